from amp_zoo.tasks.rcnn.tracking import Tracker


def box(left, top=0, score=0.9, label=1, side=20):
    return {"category_id": label, "bbox": [left, top, side, side], "score": score}


def tracks(*frames, max_tracks=0):
    """Return for each frame the left edge of each track's box."""
    tracker = Tracker(0.5, max_tracks)
    return [
        {x["track"]: x["bbox"][0] for x in tracker.update(number, found)}
        for number, found in enumerate(frames)
    ]


def test_two_objects_keep_their_tracks_as_they_pass_each_other():
    frames = [[box(x, 0, 0.9), box(110 - x, 8, 0.8)] for x in range(0, 110, 10)]
    assert tracks(*frames) == [{1: x, 2: 110 - x} for x in range(0, 110, 10)]


def test_an_object_faster_than_its_size_is_followed_but_a_far_one_is_new():
    assert tracks([box(0)], [box(25)], [box(50)], [box(300)]) == [
        {1: 0},
        {1: 25},
        {1: 50},
        {2: 300},
    ]


def test_an_unsure_detection_continues_a_track_and_starts_none():
    unsure = [box(2, score=0.2), box(100, score=0.4)]
    assert tracks(unsure, [box(0)], unsure) == [{}, {1: 0}, {1: 2}]


def test_a_track_outlasts_a_short_gap_only():
    assert tracks([box(0)], *[[]] * 20, [box(3)])[-1] == {1: 3}
    assert tracks([box(0)], *[[]] * 40, [box(3)])[-1] == {2: 3}


def test_a_part_of_an_object_gets_no_track_but_another_class_does():
    part = box(2, 2, score=0.7, side=10)
    assert tracks([box(0), part], [part | {"category_id": 2}]) == [{1: 0}, {2: 2}]


def test_a_known_number_of_objects_leaves_out_reflections_and_gives_numbers_back():
    frames = [[box(0), box(100, score=0.8), box(200, score=0.6)], *[[box(0)]] * 40]
    found = tracks(*frames, [box(0), box(300)], max_tracks=2)
    assert (found[0], found[-1]) == ({1: 0, 2: 100}, {1: 0, 2: 300})


def test_a_guessed_number_rises_for_an_object_that_lasts_but_not_for_a_glimpse():
    def counts(frames):
        tracker = Tracker(0.5, max_tracks=1)
        return [len(tracker.update(*frame)) for frame in tracker.making_room(enumerate(frames))]

    one, two = [box(0)], [box(0), box(100, score=0.8)]
    assert counts([one] * 12 + [two] * 9 + [one] * 2 + [two] * 10) == [1] * 23 + [2] * 10
    assert counts([two] * 3) == [2] * 3
    assert counts([]) == []
