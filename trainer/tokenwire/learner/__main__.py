"""One of the ranks that `local_ranks` starts."""

import sys

from tokenwire.learner._local_ranks import follow

follow(*sys.argv[1:])
