from typing import Literal

Effort = Literal["quick", "normal", "high"]
