from .tasksets import Tasksets as Tasksets
from .tasksets import draw as draw
