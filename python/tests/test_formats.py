# SPDX-License-Identifier: MPL-2.0
"""Job ids, idsets, hostlists and durations, and the helper that reads and writes them."""

import concurrent.futures
import copy
import math
import os
import pickle
import random
import signal

import pytest

from flux import _native
from flux.hostlist import Hostlist
from flux.idset import IDSET_FLAG_BRACKETS, IDSET_FLAG_RANGE, IDSET_INVALID_ID, IDset
from flux.job import JobID
from flux.util import parse_fsd

RFC_19 = 6731191091817518


def test_a_job_id_has_every_encoding():
    jobid = JobID(RFC_19)
    texts = [jobid.dec, jobid.f58, jobid.f58plain, jobid.hex, jobid.dothex, jobid.words, jobid.emoji]
    assert texts[:5] == [str(RFC_19), "ƒuZZybuNNy", "fuZZybuNNy", "0x17e9fb8df16c2e", "0017.e9fb.8df1.6c2e"]
    assert [(JobID(text), JobID(text).orig) for text in texts] == [(RFC_19, text) for text in texts]
    assert (f"{jobid}", f"{jobid:d}", repr(jobid)) == (jobid.f58, jobid.dec, f"JobID({RFC_19})")
    assert jobid.kvs == "job.0017.e9fb.8df1.6c2e"
    assert repr(pickle.loads(pickle.dumps(jobid))) == repr(copy.deepcopy(jobid)) == repr(jobid)


@pytest.mark.parametrize("value", ["", "ƒ0", "nonsense", "1\n2", -1, 1 << 64])
def test_a_bad_job_id_is_refused(value):
    with pytest.raises(ValueError, match="invalid job id"):
        JobID(value)


def test_durations():
    assert [parse_fsd(text) for text in ("90", "1.5h", "inf")] == [90, 5400, math.inf]
    with pytest.raises(ValueError, match="soon"):
        parse_fsd("soon")


def test_idsets_agree_with_sets():
    generator = random.Random(22)
    for _ in range(30):
        left, right = (set(generator.sample(range(30), generator.randrange(30))) for _ in range(2))
        ids = IDset(left)
        assert [list(ids | right), list(ids & right), list(ids - right)] == [
            sorted(each) for each in (left | right, left & right, left - right)
        ]
        assert {number for number in range(-1, 32) if number in ids} == left
        assert (IDset(str(ids)), len(ids)) == (ids, len(left))


def test_an_idset_changes_in_place_and_stays_compact():
    ids = IDset("0-3999999999")
    ids.clear(2, 3999999990).set(7)[0] = False
    assert (str(ids), ids.first(), ids.next(1), ids.next(ids.last())) == ("1,7,3999999991-3999999999", 1, 7, 2**32 - 2)
    assert IDset([3, 1, 2]).encode(IDSET_FLAG_RANGE | IDSET_FLAG_BRACKETS) == "[1-3]"
    assert (IDset("1-3").encode(0), IDset().first()) == ("1,2,3", IDSET_INVALID_ID)
    with pytest.raises(ValueError, match="idset"):
        IDset("3-1")
    with pytest.raises(ValueError, match="range"):
        IDset([-1])


def test_hostlists():
    hosts = Hostlist("n[08-10],login")
    assert (list(hosts), hosts[-1], str(hosts[[0, 1]])) == (["n08", "n09", "n10", "login"], "login", "n[08-09]")
    assert (hosts.append("n09", ["a[1-2]"]), hosts.index("n09,a2"), hosts.delete("login")) == (3, [1, 6], 1)
    assert str(hosts.uniq()) == "a[1-2],n[08-10]"
    with pytest.raises(FileNotFoundError, match="gone"):
        hosts.find("gone")
    with pytest.raises(ValueError, match="hostlist"):
        Hostlist("n[1-")


def test_a_helper_that_has_died_is_replaced():
    assert JobID(1).hex == "0x1"
    for helper in _native._idle:
        os.kill(helper._process.pid, signal.SIGKILL)
    assert JobID(2).hex == "0x2"


def test_threads_get_their_own_answers():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: JobID(number).hex, range(200))) == list(map(hex, range(200)))


def test_a_forked_child_gets_its_own_answers_and_needs_no_path(sh):
    script = """
import os
from flux.job import JobID
JobID(1).hex
os.environ["PATH"] = ""
child = os.fork()
numbers = range(500) if child else range(500, 1000)
assert [JobID(number).hex for number in numbers] == list(map(hex, numbers))
if child:
    print(os.waitpid(child, 0)[1], JobID(7).hex)
"""
    assert sh(f"python -X dev -W error - 2>&1 <<'END'\n{script}END") == "0 0x7"
