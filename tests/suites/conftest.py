import pytest


@pytest.fixture(scope="session")
def op_infos():
    """PyTorch's `OpInfo`s by name. A name may have several variants."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = {}
    for info in op_db:
        found.setdefault(info.name, []).append(info)
    return found
