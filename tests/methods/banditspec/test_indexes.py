from collections import Counter
from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from methods.banditspec.drafters.corpus import Corpus, CorpusIndex
from methods.banditspec.drafters.indexes import LookupIndex, SuffixIndex

# 256 and 1 differ in order when bytes are compared from the wrong end.
tokens = st.sampled_from([0, 1, 256, 70000])


def followers(documents, context, longest):
    """By brute force: the length of the longest suffix that goes on somewhere, and each (place, next token)."""
    for size in range(min(len(context), longest), 0, -1):
        found = [(i, d[i]) for d in documents for i in range(size, len(d)) if d[i - size : i] == context[-size:]]
        if found:
            return size, found
    return 0, []


def guesses(index, text, count=6):
    index.extend(text[:3])
    index.extend(text[3:])
    return list(islice(index.continuation(), count))


@given(st.lists(tokens, min_size=1, max_size=40), st.integers(1, 4))
def test_lookup_copies_from_the_latest_longest_match(text, max_ngram):
    _, found = followers([text], text, max_ngram)
    expected = (text[found[-1][0] :] * 6)[:6] if found else []
    assert [guess.token for guess in guesses(LookupIndex(max_ngram), text)] == expected


@given(st.lists(tokens, min_size=1, max_size=16))
def test_suffix_takes_the_commonest_then_latest_follower(text):
    made, context = guesses(SuffixIndex(), text), list(text)
    assert len(made) == (6 if text[-1] in text[:-1] else 0)
    for guess in made:
        matched, found = followers([text], context, len(context))
        votes = Counter(token for _, token in found)
        token = max(found, key=lambda each: (votes[each[1]], each[0]))[1]
        assert guess == (token, matched, votes[token], len(votes) > 1)
        context.append(token)


def test_suffix_copes_with_endless_repetition():
    assert [guess.token for guess in guesses(SuffixIndex(), [7, 8] * 10000)] == [7, 8] * 3


@given(st.lists(st.lists(tokens, max_size=20), min_size=1, max_size=3), st.lists(tokens, min_size=1, max_size=20))
def test_the_corpus_votes_among_the_longest_matches_within_documents(documents, context):
    made = guesses(CorpusIndex(Corpus(documents)), context, 20)
    for guess in made:
        matched, found = followers(documents, context, 15)
        votes = Counter(token for _, token in found)
        assert (guess.matched, guess.votes, votes[guess.token]) == (matched, *[max(votes.values())] * 2)
        context = [*context, guess.token]
    assert len(made) == 20 or not followers(documents, context, 15)[1]
