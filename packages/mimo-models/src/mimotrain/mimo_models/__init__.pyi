from .build import build_module as build_module
from .description import ModelDescription as ModelDescription
from .layers import BuildOptions as BuildOptions
from .media import Preprocessor as Preprocessor
from .names import Piece as Piece
from .settings import ModelError as ModelError
from .settings import ModelSettings as ModelSettings
from .weights import fill as fill
