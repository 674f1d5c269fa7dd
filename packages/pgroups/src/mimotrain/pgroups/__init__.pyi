from .collection import create_groups as create_groups
from .grid import Grid as Grid
from .quiet import silence_import_warnings as silence_import_warnings
from .seeding import seed_rngs as seed_rngs
from .settings import LayoutError as LayoutError
from .settings import ParallelSettings as ParallelSettings
from .world import World as World
from .world import start as start
