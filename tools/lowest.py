"""Print a pin of the lowest declared version of each dependency, and of these extras: lowest.py [EXTRA...]"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
extras = (requirement for name in sys.argv[1:] for requirement in project["optional-dependencies"][name])
for requirement in dict.fromkeys([*project["dependencies"], *extras]):
    if not (match := re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement)):
        sys.exit(f"{requirement} declares no lowest version")
    print(f"{match[1]}=={match[2]}")
