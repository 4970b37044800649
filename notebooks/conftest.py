"""Progress bars differ from run to run, so the kernels that nbval starts show none."""

import os

os.environ["TQDM_DISABLE"] = "1"
