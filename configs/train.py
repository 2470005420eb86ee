"""Train any config in this folder on a CPU. Run it again, and it resumes.

python configs/train.py configs/softgroup.py
"""

import argparse
import os
import sys
from pathlib import Path

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
sys.path.insert(0, str(Path(__file__).parent))


def main(argv=None):
    import toy  # noqa: F401 (registers the models)
    from mmengine import Config, DictAction
    from mmengine.runner import Runner

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("--work-dir", help="work_dirs/CONFIG by default")
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, metavar="KEY=VALUE")
    arguments = parser.parse_args(argv)

    config = Config.fromfile(arguments.config)
    config.merge_from_dict(arguments.cfg_options or {})
    config.work_dir = arguments.work_dir or f"work_dirs/{arguments.config.stem}"
    Runner.from_cfg(config).train()


if __name__ == "__main__":
    main()
