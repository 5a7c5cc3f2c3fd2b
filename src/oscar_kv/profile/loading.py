"""From a path to a profile, whichever form it is stored in."""

import os

from oscar_kv.errors import OscarError
from oscar_kv.files import user_path
from oscar_kv.profile.file import read_profile
from oscar_kv.profile.original import read_original_folder
from oscar_kv.profile.profile import Profile
from oscar_kv.threads import one_thread


@one_thread()
def load_profile(path: str | os.PathLike[str]) -> Profile:
    """Read a profile's file, or a folder with the original's two rotation files, which loads as `paper`."""
    file = user_path(path)
    if os.path.isdir(file):
        return read_original_folder(file)
    if path == "zoo" and not os.path.exists(file):
        raise OscarError("`zoo` needs a model's name. Run `oscar-kv zoo pull MODEL -o FILE`, then load that file.")
    return Profile(*read_profile(file))
