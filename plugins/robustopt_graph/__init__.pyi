from .datasets import load_dataset as load_dataset
from .episodes import Episodes as Episodes
from .sgc import SGC as SGC
