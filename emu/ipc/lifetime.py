"""Giving a resource back only when nothing can use it any more.

The cycle collector calls weakref callbacks and ``__del__`` on garbage before it knows that the garbage stays dead.
Another finalizer in the same cycle may still use the object, or bring it back to life. So an object that owns a
resource holds a *token*, and the resource is tied to the token. The collector does not track tokens, so a token dies
only when its owner's memory is really freed.
"""

import weakref
from collections.abc import Callable

_UNTRACKED = (lambda: None).__code__  # code objects take weak references, and the collector does not track them


def new_token() -> object:
    return _UNTRACKED.replace()


def token_for(release: Callable[..., object], *arguments: object) -> object:
    """A token whose death calls ``release(*arguments)``, on any thread. So ``release`` must take no lock."""
    token = new_token()
    weakref.finalize(token, release, *arguments).atexit = False
    return token
