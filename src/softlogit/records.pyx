"""A fast replacement for `dataclasses.replace`."""


def replace_fields(instance, **fields):
    """Return a shallow copy of the dataclass `instance`, with new values for `fields`.

    Unlike `dataclasses.replace`, this does not call `__init__`, so the class must not validate its
    fields. The saving matters in a small fit, which makes several copies. Cached properties are
    not copied.
    """
    cls = type(instance)
    cdef dict field_by_name = cls.__dataclass_fields__
    cdef dict attributes = {
        name: value for name, value in (<dict>instance.__dict__).items() if name in field_by_name
    }
    for name, value in fields.items():
        if name not in field_by_name:
            raise TypeError(f"fields must name only fields of {cls.__name__}; got {name!r}.")
        attributes[name] = value
    copy = object.__new__(cls)
    object.__setattr__(copy, "__dict__", attributes)
    return copy
