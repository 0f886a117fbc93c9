from hypothesis import given
from hypothesis import strategies as st

from guildry.core.joins import Gather, JoinState, TopicJoin
from guildry.core.message import CLIENT, Message, Split

TOPICS = ["a", "b", "c", "d"]


def arrival(topic, payload=None, **fields):
    return Message(sender=CLIENT, topics=topic, topic_published_to=topic, payload=payload or {}, **fields)


@given(
    st.lists(st.sampled_from(TOPICS), max_size=10),
    st.none() | st.integers(1, 4),
    st.lists(st.sampled_from(TOPICS), unique=True, max_size=2),
)
def test_a_bucket_is_full_exactly_when_enough_distinct_and_all_required_topics_came(
    topics, threshold, required
):
    join, bucket = TopicJoin("j", TOPICS, threshold, required), JoinState()
    for count, topic in enumerate(topics, 1):
        seen = set(topics[:count])
        full = len(seen) >= (threshold or len(TOPICS)) and seen >= set(required)
        assert join.add(bucket, arrival(topic)) == full
        assert not seen & set(bucket.missing)


@given(st.permutations(TOPICS))
def test_the_joined_message_does_not_depend_on_the_order_of_arrival(order):
    join, bucket = TopicJoin("j", TOPICS), JoinState()
    for topic in order:
        visits = {topic: 1, "shared": TOPICS.index(topic)}
        join.add(
            bucket, arrival(topic, {"last": topic, topic: 1}, session_state={"by": topic}, visits=visits)
        )
    joined = join.joined(bucket, "id")
    assert (joined.payload["last"], joined.session_state) == ("d", {"by": "d"})
    assert list(joined.payload["_inputs"]) == TOPICS
    assert joined.visits == {**dict.fromkeys(TOPICS, 1), "shared": 3}
    assert join.bucket_of(joined) is None


def test_rounds_and_items_have_buckets_of_their_own():
    join = TopicJoin("j", TOPICS)
    variants = [{}, {"visits": {"j": 1}}, *({"splits": [Split("s", "x", index, 2)]} for index in range(2))]
    assert len({join.bucket_of(arrival("a", **fields)) for fields in variants}) == 4
    assert join.bucket_of(arrival("a", visits={"other": 3})) == join.bucket_of(arrival("b"))


@given(
    st.integers(1, 70).flatmap(
        lambda n: st.tuples(st.just(n), st.lists(st.integers(0, n - 1)), st.permutations(range(n)))
    )
)
def test_a_gather_is_full_exactly_when_every_item_came_whatever_the_repeats(case):
    count, repeats, everything = case
    gather, bucket, seen = Gather("g", "s"), JoinState(), set()
    for index in [*repeats, *everything]:
        seen.add(index)
        assert gather.add(bucket, arrival("t", splits=[Split("s", "x", index, count)])) == (
            len(seen) == count
        )


def test_only_what_the_agent_is_known_to_hear_besides_passes_the_join_by():
    join = TopicJoin("j", ["a", "b"], bypassing=["a", "b", "side.*"])
    passing = [
        topic
        for topic in ("a", "side.x", "agent_inbox:j", "being.added")
        if not join.bucket_of(arrival(topic))
    ]
    assert passing == ["side.x", "agent_inbox:j"]
