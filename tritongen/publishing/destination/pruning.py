"""The files of old versions that a destination can do without."""

from tritongen.publishing.destination.change import Change, shared_file_names
from tritongen.publishing.destination.history import version_in


def prunable(change: Change, keep: int) -> list[str]:
    """Return the files to remove.

    The served versions stay, and the `keep` versions that rollbacks would reach first.
    """
    model, release = change.model, change.release
    way_back = [release]
    while (earlier := model.release(way_back[-1].previous)) and earlier.number < way_back[-1].number:
        way_back.append(earlier)
    recent = [version for past in (*way_back, *model.history[::-1]) for version in past.versions[::-1]]
    older = [
        version
        for version in dict.fromkeys([*recent, *model.stored_versions[::-1]])
        if version in model.stored_versions
    ]
    still_served = model.served if model.is_step else ()
    kept = {*release.versions, *still_served, *[version for version in older if version not in release.versions][:keep]}
    used, needed = set[str](), set[str]()
    for past in (*model.history, release):
        names = shared_file_names(past)
        if past.answers:
            names.add(past.answers)
        if kept & set(past.versions):
            needed |= names
        else:
            used |= names
    return [key for key in model.sizes if key in used - needed or version_in(key) not in (None, *kept)]
