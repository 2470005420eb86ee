"""Keep a resume from undoing an edit to an optimizer's or a scheduler's settings.

A state dict mixes what an object was built with and what training has made of it. To tell the two
apart, the modules here work on a unit, which is an optimizer with its schedulers, in this order:

1. ``notes`` remembers what each live object was built with, and ``records`` is the form in which a
   file holds that.
2. ``comparison`` finds where the live objects differ from a file's, and decides which value wins.
3. ``adjustment`` works out the rates and scheduler states that follow. ``replay`` steps an edited
   schedule up to the resumed step for it, and ``plateaus`` handles those that follow scores.
"""

from typing import Literal

# The values of `resume(settings=...)`. "edited" is for the Hooks and drop-ins: the live settings
# win where the file records others, and the stored ones win where it records none.
Choice = Literal["new", "stored", "edited"] | None
