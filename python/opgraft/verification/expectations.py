from opgraft.verification.references import Expect as Expect
from opgraft.verification.references import SavedReference as SavedReference
