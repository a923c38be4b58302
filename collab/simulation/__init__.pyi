from .dry import dry_run as dry_run
from .gpus import GPU as GPU
from .machine import Machine as Machine
from .measurements import measured_times as measured_times
from .models import ModelSizes as ModelSizes
from .planning import layouts as layouts
from .published import published_runs as published_runs
