from memspan.store import Part, RunReader
from memspan.store.writing import RunWriter


def test_registering_a_part_again_refreshes_its_detail(tmp_path):
    with RunWriter(tmp_path) as store:
        registrations = {
            store.register_part(Part("task", "key", "label", {"notes": notes})) for notes in (["stale"], [])
        }
    with RunReader(tmp_path) as store:
        assert (registrations, [part.detail for part in store.get_parts()]) == ({(1, "label")}, [{"notes": []}])
