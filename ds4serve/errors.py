"""The errors that cross layers."""


class UserError(Exception):
    """A problem that the user can fix. The message is one line and names the file or flag at fault."""


class DeviceError(Exception):
    """The device failed, and nothing that it holds can be trusted any more."""
