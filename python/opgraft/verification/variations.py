from opgraft.verification.coverage import CheckInputs as CheckInputs
from opgraft.verification.coverage import Feeds as Feeds
