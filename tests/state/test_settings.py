"""An edited setting is never undone, and what training has changed is not taken for an edit."""

import gc
import logging
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import ckptreg
from support.reference import Attributes
from support.runs import assert_same, train
from support.schedules import SCHEDULERS, Noam, advance

pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter", "ignore:Detected call of")


def build(*schedulers, kind=optim.AdamW, edit=0, head=None, **options):
    """A model, an optimizer with two groups, and schedulers by their names or makers."""
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], **(head or {})}]
    state = {"model": model, "optimizer": kind(groups, **{"lr": 0.1, **options})}
    for index, maker in enumerate(schedulers):
        state[f"scheduler{index or ''}"] = SCHEDULERS.get(maker, maker)(state["optimizer"], edit)
    return state


def plateau(optimizer, edit):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1 + edit)


def option(state, key="lr"):
    return [group[key] for group in state["optimizer"].param_groups]


def course(state, steps):
    """Train, and give the options that each step was taken with."""
    seen = []
    for step in steps:
        groups = state["optimizer"].param_groups
        seen.append([(float(g["lr"]), g.get("betas"), g.get("momentum")) for g in groups])
        train(state)
        for name in state:
            if name.startswith("scheduler"):
                advance(state[name], step)
    return seen


def run(directory, state, *, seen="early", by_hand=lambda state: None):
    """Train for six steps and save: with a Checkpointer that was made before the training, with
    one that is made only for the save, or with ``torch.save``."""
    early = ckptreg.Checkpointer(directory, state) if seen == "early" else None
    course(state, range(6))
    by_hand(state)
    if seen == "never":
        torch.save({n: value.state_dict() for n, value in state.items()}, directory / "step_5.pth")
    else:
        with early or ckptreg.Checkpointer(directory, state) as ckpt:
            ckpt.save(5)
    return state


def resume(directory, state, *, save=None, **options):
    with ckptreg.Checkpointer(directory, state) as ckpt:
        ckpt.resume(**options)
        if save:
            ckpt.save(save)
    return state


def refused(directory, state, message, **options):
    def look():
        states = {name: value.state_dict() for name, value in state.items()}
        return repr((states, state["optimizer"].param_groups))

    before = look()
    with pytest.raises(ckptreg.MismatchError, match=message):
        resume(directory, state, **options)
    assert look() == before
    return state


def halve(state):
    for group in state["optimizer"].param_groups:
        group["lr"] /= 2


@pytest.mark.parametrize("seen", ["early", "late", "never"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_new_settings_give_the_course_of_a_run_that_was_built_with_them(kind, seen, tmp_path):
    old = run(tmp_path, build(kind), seen=seen)
    unbroken = course(old, range(6, 10))
    assert course(resume(tmp_path, build(kind)), range(6, 10)) == unbroken
    for edit in ({"edit": 1}, {"lr": 0.03}):
        state = build(kind, **edit)
        if seen != "never":
            refused(tmp_path, state, r"was .* and is now .*\n.*settings='new'.*settings='stored'")
        resume(tmp_path, state, settings="new")
        assert course(state, range(6, 10)) == course(build(kind, **edit), range(10))[6:]
    kept = resume(tmp_path, build(kind, lr=0.03), settings="stored")
    assert course(kept, range(6, 10)) == unbroken


def test_a_stored_function_cannot_be_kept(tmp_path):
    run(tmp_path, build("partial"))
    state = refused(tmp_path, build("partial", edit=1), "function's total was 20 and is now 40")
    refused(tmp_path, state, "a file holds no code", settings="stored")


def test_what_a_function_reads_may_change_without_being_an_edit(tmp_path):
    def again(started):
        config = {"started": started, "decay": 0.9}
        return build(lambda o, _: lr_scheduler.LambdaLR(o, lambda step: config["decay"] ** step))

    old = run(tmp_path, again("Monday"))
    assert option(resume(tmp_path, again("Tuesday"))) == option(old)


@pytest.mark.parametrize("scope", ["global", "closure"])
@pytest.mark.parametrize("place", ["total", "args.total", "config['train']['total']"])
def test_a_number_that_a_function_reads_is_a_setting(place, scope, tmp_path):
    def again(total):
        args, config = SimpleNamespace(total=total), {"train": {"total": total}}
        names = {"total": total, "args": args, "config": config}
        source = f"lambda total, args, config: lambda step: 1 - step / {place}"
        if scope == "global":
            function = eval(source.partition(": ")[2], names)  # noqa: S307
        else:
            function = eval(source)(**names)  # noqa: S307
        return build(lambda o, _: lr_scheduler.LambdaLR(o, function))

    old = run(tmp_path, again(10))
    assert option(resume(tmp_path, again(10))) == option(old)
    state = refused(tmp_path, again(20), "total was 10 and is now 20")
    assert option(resume(tmp_path, state, settings="new")) == pytest.approx([0.07, 0.07])


def test_another_class_of_optimizer_cannot_keep_the_stored_settings(tmp_path):
    run(tmp_path, build(kind=optim.Adam, weight_decay=0.1))
    state = refused(tmp_path, build(weight_decay=0.1), "was 'Adam' and is now 'AdamW'")
    refused(tmp_path, state, "cannot go on as the Adam", settings="stored")
    assert resume(tmp_path, state, settings="new")["optimizer"].state


def test_a_scheduler_is_known_by_the_name_of_its_class(tmp_path):
    def again(steps):
        state = build()
        return {**state, "rate": Noam(state["optimizer"], steps)}

    run(tmp_path, again(3))
    refused(tmp_path, again(9), "'rate': warmup was 3 and is now 9")


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


class Ramp:
    """Nothing in this name says that it is a scheduler."""

    def __init__(self, opt, length):
        self.opt, self.length, self.done = opt, length, 0

    def step(self):
        self.done += 1
        set_rate(self.opt, self.done / self.length)

    def state_dict(self):
        return {"length": self.length, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_scheduler_is_known_by_what_it_does(tmp_path):
    def again(length):
        state = build()
        return {**state, "pace": Ramp(state["optimizer"], length)}

    run(tmp_path, again(10), by_hand=lambda state: [state["pace"].step() for _ in range(4)])
    assert option(resume(tmp_path, again(10))) == [0.4, 0.4]
    state = refused(tmp_path, again(20), "'pace': length was 10 and is now 20")
    assert option(resume(tmp_path, state, settings="new")) == [0.2, 0.2]


@pytest.mark.parametrize("holds_the_model", [True, False])
def test_a_trainer_that_sets_the_rate_is_no_scheduler(holds_the_model, tmp_path):
    class WarmupLoop(Ramp):
        def learn(self, loss):
            loss.backward()

    def again(length):
        state = build()
        trainer = (Ramp if holds_the_model else WarmupLoop)(state["optimizer"], length)
        trainer.net = state["model"] if holds_the_model else None
        return {**state, "trainer": trainer}

    run(tmp_path, again(10))
    assert resume(tmp_path, again(20))["trainer"].length == 10


class Paced:
    """An optimizer's wrapper that is also its schedule, and has both in one state dict."""

    def __init__(self, optimizer, length):
        self.optimizer, self.length, self.done = optimizer, length, 0

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self):
        self.done += 1
        set_rate(self.optimizer, self.done / self.length)
        self.optimizer.step()

    def state_dict(self):
        return {"length": self.length, "done": self.done, "inner": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.length, self.done = state["length"], state["done"]
        self.optimizer.load_state_dict(state["inner"])


def test_a_setting_of_an_optimizers_wrapper_is_not_undone(tmp_path):
    def again(length):
        state = build()
        return {**state, "optimizer": Paced(state["optimizer"], length)}

    def rate_of_next_step(state):
        train(state)
        return option(state)[0]

    run(tmp_path, again(100))
    assert rate_of_next_step(resume(tmp_path, again(100))) == 0.07
    refused(tmp_path, again(200), "'optimizer': its length was 100 and is now 200")
    assert rate_of_next_step(resume(tmp_path, again(200), settings="stored")) == 0.07
    assert rate_of_next_step(resume(tmp_path, again(200), settings="new", save=6)) == 0.035
    assert rate_of_next_step(resume(tmp_path, again(200))) == 0.035


class Several:
    def __init__(self, *members):
        self.members = members

    def step(self):
        for member in self.members:
            member.step()

    def state_dict(self):
        return {"all": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state):
        for member, stored in zip(self.members, state["all"], strict=True):
            member.load_state_dict(stored)


@pytest.mark.parametrize("seen", ["early", "late"])
def test_an_edit_to_a_scheduler_inside_a_wrapper_is_not_undone(seen, tmp_path):
    def again(length=20, **options):
        return build(lambda o, _: Several(lr_scheduler.CosineAnnealingLR(o, length)), **options)

    unbroken = course(run(tmp_path, again(), seen=seen), range(6, 9))
    assert course(resume(tmp_path, again()), range(6, 9)) == unbroken
    refused(tmp_path, again(40), "inner scheduler 1's T_max was 20 and is now 40")
    for edited in (again(40), again(lr=0.3)):
        refused(tmp_path, edited, "cannot be applied through the wrapper", settings="new")
    assert course(resume(tmp_path, again(40), settings="stored"), range(6, 9)) == unbroken


def test_a_rate_that_is_a_tensor_stays_on_its_device(tmp_path):
    def again(device):
        state = build()
        state["optimizer"].param_groups[0]["lr"] = torch.tensor(0.1, device=device)
        return state

    with ckptreg.Checkpointer(tmp_path, again("cpu")) as ckpt:
        ckpt.save(0)
    assert option(resume(tmp_path, again("meta")))[0].is_meta


@pytest.mark.parametrize("seen", ["early", "late"])
def test_the_error_lists_each_difference(seen, tmp_path):
    run(tmp_path, build("multistep", head={"lr": 0.2}), seen=seen)
    state = build("multistep", edit=1, head={"lr": 0.3}, betas=(0.8, 0.9))
    with pytest.raises(ckptreg.MismatchError) as caught:
        resume(tmp_path, state)
    assert sorted(str(caught.value).splitlines()[1:-1]) == [
        "  'optimizer': betas was [0.9, 0.999] and is now [0.8, 0.9]",
        "  'optimizer': lr was 0.2 and is now 0.3 in group 1",
        "  'scheduler': milestones was [2, 4] and is now [2, 8]",
    ]


@pytest.mark.parametrize("seen", ["early", "late"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("schedulers", [(), ("step",), (plateau,)])
def test_a_rate_that_training_changed_is_no_edit(schedulers, kind, seen, tmp_path):
    def by_hand(state):
        halve(state)
        state["optimizer"].zero_grad()  # Then plain SGD shows no sign of having stepped.

    def again(**options):
        return build(*schedulers, kind=kind, **options)

    rates = option(run(tmp_path, again(), seen=seen, by_hand=by_hand))
    for step in (6, 7):
        assert option(resume(tmp_path, again(), save=step)) == rates
    state = refused(tmp_path, again(weight_decay=0.3), "weight_decay was")
    resume(tmp_path, state, settings="new", save=8)
    assert (option(state), option(state, "weight_decay")) == (rates, [0.3, 0.3])
    assert option(resume(tmp_path, again(weight_decay=0.3))) == rates


def test_a_new_checkpointer_for_each_save_records_only_what_it_can_know(tmp_path):
    def again(**options):
        return build(head={"lr": 0.4}, **options)

    state = run(tmp_path, again(), seen="late", by_hand=halve)
    halve(state)
    with ckptreg.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(6)
    for step in (7, 8):
        assert option(resume(tmp_path, again(), settings="edited", save=step)) == [0.025, 0.1]
    assert option(resume(tmp_path, again(lr=0.2), settings="edited")) == [0.05, 0.1]


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_an_edit_to_one_group_leaves_the_others_alone(kind, tmp_path):
    old = run(
        tmp_path, build("step", kind=kind, head={"lr": 0.4, "weight_decay": 0.2}), by_hand=halve
    )
    state = build("step", kind=kind, head={"lr": 0.8, "weight_decay": 0.1})
    refused(tmp_path, state, "weight_decay was 0.2 and is now 0.1 in group 1")
    resume(tmp_path, state, settings="new")
    assert option(state) == state["scheduler"].get_last_lr() == [option(old)[0], 0.1]


@pytest.mark.parametrize("seen", ["early", "late"])
@pytest.mark.parametrize("beside", [(), ("linear",), ("exponential",)])
def test_the_cuts_on_a_plateau_carry_over(beside, seen, tmp_path):
    old = run(tmp_path, build(*beside, plateau), seen=seen)
    state = refused(tmp_path, build(*beside, plateau, lr=0.02), "lr was 0.1 and is now 0.02")
    resume(tmp_path, state, settings="new")
    twin = build(*beside, plateau, lr=0.02)
    course(twin, range(10))
    course(state, range(6, 10))
    assert option(state) == pytest.approx(option(twin))
    if not beside:
        patient = resume(tmp_path, build(plateau, edit=1), settings="new")
        assert option(patient) == option(old) == [0.025, 0.025]
        assert (patient["scheduler"].patience, patient["scheduler"].best) == (2, 1)


def test_a_warm_up_beside_a_plateau_can_be_edited(tmp_path):
    def again(steps):
        return build(lambda o, _: lr_scheduler.LinearLR(o, 0.1, total_iters=steps), plateau)

    run(tmp_path, again(8))
    twin = again(12)
    course(twin, range(6))
    assert option(resume(tmp_path, again(12), settings="new")) == pytest.approx(option(twin))


def test_a_plateau_in_a_file_that_records_nothing(tmp_path):
    run(tmp_path, build(plateau), seen="never")
    assert option(resume(tmp_path, build(plateau, weight_decay=0.3), settings="new"))[0] == 0.025
    assert option(resume(tmp_path, build(plateau, lr=0.003), settings="new"))[0] == 0.003


def test_a_plateau_forgets_its_best_score_when_the_direction_changes(tmp_path):
    run(tmp_path, build(plateau))
    state = build(lambda o, _: lr_scheduler.ReduceLROnPlateau(o, "max", 0.5, 1))
    assert resume(tmp_path, state, settings="new")["scheduler"].best == -float("inf")


def test_keeping_the_stored_settings_is_not_forgotten_by_later_requeues(tmp_path):
    rates = option(run(tmp_path, build("cosine")))
    state = resume(tmp_path, build("cosine", edit=1, lr=0.3), settings="stored", save=6)
    assert option(resume(tmp_path, state)) == rates  # The same objects are not asked twice.
    refused(tmp_path, build("cosine", edit=1, lr=0.3), "lr was 0.1(.|\n)*T_max was 6")
    assert option(resume(tmp_path, build("cosine"))) == rates
    resume(tmp_path, state, settings="new", save=7)
    assert course(state, [6]) == course(build("cosine", edit=1, lr=0.3), range(7))[6:]
    resume(tmp_path, build("cosine", edit=1, lr=0.3))
    refused(tmp_path, build("cosine"), "lr was 0.3")


@pytest.mark.parametrize("seen", ["early", "late"])
@pytest.mark.parametrize("settings", [None, "new"])
@pytest.mark.parametrize("kind", ["cosine", "subclass", "lambda", plateau])
def test_going_back_within_a_process_is_no_edit(kind, settings, seen, tmp_path):
    state = run(tmp_path, build(kind), seen=seen)
    first = course(state, range(6, 9))
    for _ in range(2):
        assert course(resume(tmp_path, state, settings=settings), range(6, 9)) == first


def test_a_trained_optimizer_is_still_known_by_its_defaults(tmp_path):
    run(tmp_path, build())
    state = refused(tmp_path, train(build(weight_decay=0.3)), "weight_decay was 0.01")
    assert option(resume(tmp_path, state, settings="new"), "weight_decay") == [0.3, 0.3]


def test_an_option_that_is_set_just_before_the_resume_counts_as_built(tmp_path):
    def start(rate, **options):
        state = build()
        with ckptreg.Checkpointer(tmp_path, state) as ckpt:
            state["optimizer"].param_groups[0]["lr"] = rate
            step = ckpt.resume(**options).next_step
            train(state)
            ckpt.save(step)
        return option(state)[0]

    assert [start(0.5), start(0.5)] == [0.5, 0.5]
    with pytest.raises(ckptreg.MismatchError, match="lr was 0.5 and is now 0.6 in group 0"):
        start(0.6)


@pytest.mark.parametrize("settings", [None, "edited"])
def test_stored_settings_win_where_a_file_records_none(settings, tmp_path):
    def again(**options):
        return build("cosine", edit=1, lr=0.3, **options)

    rates = option(run(tmp_path, build("cosine"), seen="never"))
    for step in (6, 7):  # A requeued job must not change its mind.
        with pytest.warns(ckptreg.CheckpointWarning, match="stored settings win.*T_max was 6"):
            state = resume(tmp_path, again(), settings=settings, save=step)
        assert (option(state), state["scheduler"].T_max) == (rates, 6)
    resume(tmp_path, build("cosine"))
    refused(tmp_path, again(weight_decay=0.3), "weight_decay was 0.01")
    assert course(resume(tmp_path, again(), settings="new"), [6]) == course(again(), range(7))[6:]


def test_edits_that_are_applied_are_logged_and_returned(tmp_path, caplog):
    run(tmp_path, build())
    with ckptreg.Checkpointer(tmp_path, build(eps=0.5)) as ckpt:
        (edit,) = ckpt.resume(settings="edited").edits
    assert edit == "'optimizer': eps was 1e-08 and is now 0.5"
    (record,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert edit in record.message


def test_a_group_that_was_added_during_training(tmp_path):
    def again(*, added, **options):
        state = build("step", **options)
        state["optimizer"].param_groups.pop()
        state["scheduler"] = SCHEDULERS["step"](state["optimizer"], 0)
        return add(state) if added else state

    def add(state):
        state["optimizer"].add_param_group({"params": [state["model"].bias], "lr": 0.04})
        return state

    rates = option(run(tmp_path, again(added=False), by_hand=lambda state: halve(add(state))))
    refused(tmp_path, again(added=False), "also trains 'bias'; add those before resuming")
    assert option(resume(tmp_path, again(added=True), save=6)) == rates
    state = resume(tmp_path, again(added=True, eps=0.5), settings="edited")
    assert (option(state), option(state, "eps")) == (rates, [0.5, 0.5])


def test_how_a_step_is_computed_is_the_live_optimizers_choice(tmp_path):
    old = run(tmp_path, build(foreach=False))
    assert option(resume(tmp_path, build(foreach=True)), "foreach") == [True, True]
    newer = build()
    for table in (newer["optimizer"].defaults, *newer["optimizer"].param_groups):
        table["added_by_a_newer_torch"] = True
    assert option(resume(tmp_path, newer, save=6), "added_by_a_newer_torch") == [True, True]
    assert option(resume(tmp_path, build())) == option(old)


class Counting(optim.AdamW):
    """It keeps a count among its defaults, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, lr, weight_decay=weight_decay)
        for table in (self.defaults, *self.param_groups):
            table["k"] = 0

    def step(self):
        super().step()
        for group in self.param_groups:
            group["k"] += 1


@pytest.mark.parametrize("seen", ["early", "late", "never"])
def test_a_count_in_the_groups_is_not_a_setting(seen, tmp_path):
    run(tmp_path, build(kind=Counting), seen=seen)
    state = resume(tmp_path, build(kind=Counting, weight_decay=0.3), settings="new")
    assert (option(state, "k"), option(state, "weight_decay")) == ([6, 6], [0.3, 0.3])


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        (optim.Adam, {"amsgrad": True}),
        (optim.RMSprop, {"centered": True, "momentum": 0.9}),
        (optim.SGD, {"momentum": 0.9}),
    ],
)
def test_an_option_that_needs_more_state_can_be_switched_on(kind, edit, tmp_path):
    run(tmp_path, build(kind=kind))
    state = train(resume(tmp_path, build(kind=kind, **edit), settings="new"))
    assert edit.items() <= state["optimizer"].param_groups[0].items()
    assert state["model"].weight.isfinite().all()


def test_an_option_of_the_users_own_can_be_taken_away(tmp_path):
    run(tmp_path, build(head={"lr_scale": 0.5}))
    state = refused(tmp_path, build(), "lr_scale was 0.5 and is now not set")
    assert "lr_scale" not in resume(tmp_path, state, settings="new")["optimizer"].param_groups[1]


def test_a_rate_that_is_a_tensor(tmp_path):
    if torch.__version__ < "2.5":
        pytest.skip("this torch takes no tensor as a rate")

    def again(rate):
        state = {"model": (model := nn.Linear(2, 2))}
        state["optimizer"] = optim.AdamW(model.parameters(), torch.tensor(rate))
        return {**state, "scheduler": SCHEDULERS["step"](state["optimizer"], 0)}

    old = run(tmp_path, again(0.1), seen="late")
    assert_same(option(resume(tmp_path, again(0.1))), option(old))
    state = resume(tmp_path, refused(tmp_path, again(0.2), "lr was"), settings="new")
    assert_same(option(state), [option(old)[0] * 2])


@pytest.mark.parametrize("seen", ["early", "never"])
@pytest.mark.parametrize("other", ["step", "sequential", plateau])
def test_another_kind_of_scheduler(other, seen, tmp_path):
    run(tmp_path, build(other), seen=seen)
    state = build("cosine", edit=1)
    refused(tmp_path, state, "cannot follow the schedule.*settings='new'", settings="stored")
    resume(tmp_path, state, settings="new")
    assert course(state, range(6, 9)) == course(build("cosine", edit=1), range(9))[6:]


def test_a_schedule_that_ends_before_the_resumed_step_is_refused(tmp_path):
    run(tmp_path, build("one_cycle"))
    state = build(lambda o, _: lr_scheduler.OneCycleLR(o, 0.1, 4))
    refused(tmp_path, state, "could not be stepped up", settings="new")


@pytest.mark.parametrize("main_first", [False, True])
def test_schedulers_that_take_turns(main_first, tmp_path):
    def again(rate):
        state = build(lr=rate)
        main = lr_scheduler.ExponentialLR(state["optimizer"], 0.5)
        warm = lr_scheduler.LambdaLR(state["optimizer"], lambda step: (step + 1) / 3)
        both = [("main", main), ("warm", warm)]
        return {**state, **dict(both if main_first else both[::-1])}

    def trained(state):
        for step in range(6):
            train(state)["warm" if step < 2 else "main"].step()
        return state

    with ckptreg.Checkpointer(tmp_path, trained(again(0.1))) as ckpt:
        ckpt.save(5)
    assert option(resume(tmp_path, again(0.3), settings="new")) == option(trained(again(0.3)))


@pytest.mark.parametrize("optimizer", ["skipped", "not in the state"])
@pytest.mark.parametrize("kind", ["linear", "cosine", "one_cycle", "sequential", "told", plateau])
def test_a_schedule_without_its_optimizer_gives_the_right_rate(kind, optimizer, tmp_path):
    def part(state):
        return {n: v for n, v in state.items() if n != "optimizer" or optimizer == "skipped"}

    old = build(kind)
    with ckptreg.Checkpointer(tmp_path, part(old)) as ckpt:
        course(old, range(6))
        ckpt.save(5)
    skip = ["optimizer"] if optimizer == "skipped" else []
    state, faster = build(kind, weight_decay=0.3), build(kind, lr=0.2)
    resume(tmp_path, part(state), skip=skip)
    assert not state["optimizer"].state
    assert option(state, "weight_decay") == [0.3, 0.3]
    assert course(state, range(6, 10)) == course(old, range(6, 10))
    if skip:  # The rate is then the skipped optimizer's own affair.
        resume(tmp_path, faster, skip=skip)
        assert course(faster, range(6, 10)) == course(build(kind, lr=0.2), range(10))[6:]


def test_a_scheduler_that_is_skipped_starts_from_its_own_rate(tmp_path):
    run(tmp_path, build("cosine"))
    state = resume(tmp_path, build("cosine", edit=1, lr=0.3), skip=["scheduler"], save=6)
    assert state["optimizer"].state
    assert course(state, range(4)) == course(build("cosine", edit=1, lr=0.3), range(4))
    resume(tmp_path, build("cosine", edit=1, lr=0.3))


def test_new_settings_without_the_old_scheduler_give_the_rate_as_built(tmp_path):
    run(tmp_path, build("cosine"))
    assert option(resume(tmp_path, build(lr=0.03), settings="new")) == [0.03, 0.03]
    assert option(resume(tmp_path, build(), settings="new")) == [0.1, 0.1]


@pytest.mark.parametrize("seen", ["early", "late"])
def test_an_edited_rate_under_a_scheduler_that_is_not_in_the_state(seen, tmp_path):
    old, state = build("step"), build("step", lr=0.3)
    course(old, range(0 if seen == "early" else 6))
    with ckptreg.Checkpointer(tmp_path, {"optimizer": old["optimizer"]}) as ckpt:
        course(old, range(6 if seen == "early" else 0))
        ckpt.save(5)
    resume(tmp_path, {"optimizer": state["optimizer"]}, settings="new")
    assert option(state) == pytest.approx([0.3 / 8] * 2)


def test_a_scheduler_that_sets_no_rate_itself(tmp_path):
    class Curriculum(Attributes):
        def __init__(self, stages, step=0):
            super().__init__(stages=stages, step=step, seed=torch.rand(1))

    def start(stages, **options):
        state = {"model": nn.Linear(1, 1), "schedule": Curriculum(stages)}
        with ckptreg.Checkpointer(tmp_path, state) as ckpt:
            step = ckpt.resume(**options).next_step
            state["schedule"].step += 1
            ckpt.save(step)
        return state["schedule"].stages, state["schedule"].step

    assert [start(3), start(3), start(4, settings="new")] == [(3, 1), (3, 2), (4, 3)]
    with pytest.raises(ckptreg.MismatchError, match="stages was 4 and is now 5"):
        start(5)


def test_notes_do_not_keep_a_model_alive(tmp_path):
    state = run(tmp_path, build("one_cycle", "swa"))
    weight = weakref.ref(state["model"].weight)
    del state
    gc.collect()
    assert weight() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seen", ["early", "never"])
def test_mmengines_schedulers_by_epoch_and_by_iteration(seen, tmp_path):
    mm = pytest.importorskip("mmengine.optim")

    def again(end=4, lr=0.1, decay=0.01):
        state = build(kind=optim.SGD, lr=lr, momentum=0.9, weight_decay=decay)
        wrapper = state["optimizer"] = mm.OptimWrapper(state["optimizer"])
        schedulers = [
            mm.LinearLR(wrapper, 0.01, by_epoch=False, end=5),
            mm.CosineAnnealingLR(wrapper, eta_min=0.001, end=end),
            mm.LinearMomentum.build_iter_from_epoch(wrapper, 0.5, end=end, epoch_length=3),
            mm.ExponentialParamScheduler(wrapper, "weight_decay", 0.9),
        ]
        return {**state, **{f"p{i}": scheduler for i, scheduler in enumerate(schedulers)}}

    def trained(state, epochs):
        for _ in range(epochs):
            for by_epoch in (False, False, False, True):
                for name in ("p0", "p1", "p2", "p3"):
                    if state[name].by_epoch == by_epoch:
                        state[name].step()
        return [option(state, key) for key in ("lr", "momentum", "weight_decay")]

    old = again()
    with ckptreg.Checkpointer(tmp_path, old) as ckpt:
        trained(old, 2)
        if seen == "never":
            torch.save({n: v.state_dict() for n, v in old.items()}, tmp_path / "step_1.pth")
        else:
            ckpt.save(1)
    assert trained(resume(tmp_path, again()), 1) == trained(old, 1)
    for edit in ({"end": 8}, {"lr": 0.5}, {"decay": 0.2}):
        state = resume(tmp_path, again(**edit), settings="new")
        assert trained(state, 1) == trained(again(**edit), 3)
