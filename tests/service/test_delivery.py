"""Results reach a real webhook and a real MLLP receiver, once each and under the right case."""

import base64
import hmac
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
from hl7apy.parser import parse_message
from msgspec.structs import replace

from stainline.benchmarks.receivers import MllpReceiver, WebhookReceiver
from stainline.benchmarks.service import process
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.reason_codes import ReasonCode
from stainline.engine.inference.pooling import Bag
from stainline.engine.results.cases import decide_case
from stainline.engine.results.decision import Rule
from stainline.engine.results.result import SlideResult
from stainline.service import server
from stainline.service.case_summary import CaseSlide, summarise_case
from stainline.service.database import Database, open_database
from stainline.service.delivery import backlog
from stainline.service.delivery.routing import DeliveryRouter
from stainline.service.delivery.sender import ChannelSender
from stainline.service.quiet_time import Observation

KEY = bytes(range(32))
SECRET = "whsec_" + base64.b64encode(KEY).decode()
PATTERN = r"([Ss]\d+)_.*"
RULE = Rule(
    "MSIH", 0.25, "site", "a test", ("MSIH", "nonMSIH"), "MSS-AI", "Leeds", "bench 2", ("GT450",)
)


wait_until = partial(process.wait_until, timeout_s=60, poll_interval_s=0.005)


def complete_round(observation):
    for completed_round_start in (None, math.inf):
        observation.record_poll(completed_round_start, has_problems=False)
    return observation


class DeliveryHarness:
    """An outbox database, a webhook receiver and an MLLP receiver."""

    def __init__(self, directory, database, webhook, mllp):
        self.directory, self.database, self.webhook, self.mllp = directory, database, webhook, mllp
        self.result_count = 0
        self.configure(PATTERN)

    def configure(self, pattern):
        addresses = {"webhook": self.webhook.url, "mllp": self.mllp.address}
        self.delivery = DeliveryRouter(**addresses, accession=pattern, secret=SECRET)

    @contextmanager
    def run_senders(self, observation=None, **options):
        """Run each channel's sender on a thread, as the service does."""
        stop_event, observation = threading.Event(), observation or complete_round(Observation())

        def run_sender(channel):
            sender = ChannelSender(channel, observation, retry_delay_s=0.002, **options)
            with closing(Database(self.directory, durable=False)) as database:
                while not stop_event.wait(sender.run_step(database)):
                    pass

        with ThreadPoolExecutor() as pool:
            outcomes = pool.map(run_sender, self.delivery.channels)
            try:
                yield
            finally:
                stop_event.set()
        list(outcomes)

    def enqueue_result(self, name, score=0.01, *, status="scored", supersedes=None):
        """Enqueue a case of one slide, and return the slide's id."""
        result = SlideResult(
            name,
            "scored",
            reason_codes=(ReasonCode.QC_OFF,),
            probabilities={"isMSIH_MSIH": score, "isMSIH_nonMSIH": 1 - score},
            rules={"isMSIH": RULE},
            tumour_confirmed=True,
            scanner_model="GT450",
            bags={"isMSIH": Bag([0.0], [[math.log(score), math.log(1 - score)]])},
            provenance={"bundle": "abc", "path": "/scans/private"},
        )
        if status != "scored":
            result = result.mark_not_assessable(ReasonCode.QC_FOCUS, "out of focus", "rescan")
            result = replace(result, status=status)
        self.result_count += 1
        slide_id, case = supersedes or self.result_count, decide_case([result])
        accession = self.delivery.find_accession(result.slide)
        slides = [CaseSlide(slide_id, result.slide, status)]
        summary = summarise_case(accession, case, slides, provisional=False)
        slide = SimpleNamespace(
            id=slide_id, result_id=self.result_count, is_pending=False, modification_time=None
        )
        with self.database.begin_transaction():
            self.delivery.enqueue_result(self.database, slide, case.slides[0], summary)
        return slide_id

    def count_messages(self, state):
        return sum(getattr(each, state) for each in backlog.list_backlogs(self.database))

    def list_problems(self):
        return [
            problem for each in backlog.list_backlogs(self.database) for problem in each.problems
        ]

    def deliver_all(self):
        with self.run_senders():
            wait_until(lambda: not self.count_messages("waiting"))

    def reject_messages(self, is_rejected):
        self.webhook.answer = lambda m: 422 if is_rejected(m) else 200
        self.mllp.answer = lambda m: f"AE|{m.id}|no such order" if is_rejected(m) else f"AA|{m.id}"


@pytest.fixture
def harness(tmp_path):
    with WebhookReceiver() as webhook, MllpReceiver() as mllp, open_database(tmp_path) as database:
        database.execute("PRAGMA synchronous = OFF")
        yield DeliveryHarness(tmp_path, database, webhook, mllp)


def test_outages_and_a_restart_lose_nothing(harness):
    names = [f"S{number}_A.svs" for number in range(12)]
    with harness.run_senders():
        for down, up, part in (
            (harness.webhook, harness.mllp, names[:4]),
            (harness.mllp, harness.webhook, names[4:8]),
        ):
            down.stop()
            up.start()
            for name in part:
                harness.enqueue_result(name)
            wait_until(lambda up=up, part=part: {*part} <= {m.slide for m in up.accepted})
            wait_until(lambda: any("no answer" in p.detail for p in harness.list_problems()))
            assert not {*part} & {m.slide for m in down.accepted}
    assert backlog.list_backlogs(harness.database)[1].oldest_s > 0
    harness.mllp.start()
    for name in names[8:]:
        harness.enqueue_result(name)
    harness.deliver_all()
    by_webhook, by_mllp = (
        {m.id: m.slide for m in r.accepted} for r in (harness.webhook, harness.mllp)
    )
    assert by_webhook == by_mllp
    assert sorted(by_mllp.values()) == sorted(names)
    assert not harness.list_problems()


def test_a_rule_out_stays_in_the_outbox_until_the_watched_files_are_checked(harness):
    harness.enqueue_result("S1_A.svs")
    harness.enqueue_result("S2_A.svs", 0.9)
    observation = Observation()
    with harness.run_senders(observation):
        wait_until(lambda: harness.webhook.accepted and harness.mllp.accepted)
        assert {m.slide for m in harness.webhook.received + harness.mllp.received} == {"S2_A.svs"}
        complete_round(observation)
        wait_until(lambda: not harness.count_messages("waiting"))


def test_a_retry_is_the_same_message(harness):
    statuses = iter([None, 503, 307, 500, 200])
    acks = iter([None, "AA|another", "AA|", "AR|{}", "CE|{}", "CA|{}"])
    harness.webhook.answer = lambda _: next(statuses)
    harness.mllp.answer = lambda m: (ack := next(acks)) and ack.format(m.id)
    harness.enqueue_result("S1_A.svs")
    harness.deliver_all()
    assert [len(r.received) for r in (harness.webhook, harness.mllp)] == [5, 6]
    assert [len({m.body for m in r.received}) for r in (harness.webhook, harness.mllp)] == [1, 1]


def test_a_hung_receiver_times_out(harness):
    harness.enqueue_result("S1_A.svs")
    release_event = threading.Event()
    harness.webhook.answer = harness.mllp.answer = lambda _: release_event.wait(60) and None
    with harness.run_senders(timeout_s=0.05):
        wait_until(lambda: len(harness.list_problems()) == 2)
        release_event.set()
    assert harness.count_messages("waiting") == 2
    assert all(problem.detail.startswith("no answer") for problem in harness.list_problems())


def test_a_message_that_is_never_acknowledged_can_be_dismissed(harness):
    harness.mllp.answer = lambda m: f"AA|{m.id}" if m.correction else "AA|another"
    harness.enqueue_result("S1_A.svs", supersedes=harness.enqueue_result("S1_A.svs", 0.9))
    first = harness.database.fetch_value("SELECT id FROM notices ORDER BY rowid")
    assert not backlog.dismiss_message(harness.database, "mllp", first)
    with harness.run_senders():
        wait_until(harness.list_problems)
    harness.database.execute("UPDATE outbox SET attempts = 10")
    assert not harness.mllp.accepted and backlog.dismiss_message(harness.database, "mllp", first)
    harness.deliver_all()
    assert [m.correction for m in harness.mllp.accepted] == [True]


@pytest.mark.parametrize("ack", ["AR||", "AE", 'CR|""|bad header'])
def test_a_rejection_without_a_control_id_does_not_block_the_accession(harness, ack):
    harness.mllp.answer = lambda m: f"AA|{m.id}" if m.correction else ack
    harness.enqueue_result("S1_A.svs", supersedes=harness.enqueue_result("S1_A.svs", 0.9))
    harness.deliver_all()
    assert [m.correction for m in harness.mllp.accepted] == [True]
    [problem] = harness.list_problems()
    assert problem.state == "replaced" and problem.detail.startswith(f"refused: {ack[:2]}")
    kinds = harness.database.fetch_column("SELECT kind FROM events WHERE channel = 'mllp'")
    assert kinds == ["refused", "replaced", "delivered"]


def test_a_redirect_is_a_rejection(harness):
    harness.webhook.answer = lambda _: 302
    harness.enqueue_result("S1_A.svs")
    with harness.run_senders():
        wait_until(
            lambda: any("302 Found; redirects are not" in p.detail for p in harness.list_problems())
        )


def test_the_webhook_is_versioned_and_signed(harness):
    harness.enqueue_result("S1_A.svs")
    harness.deliver_all()
    [message] = harness.webhook.accepted
    body, codes = json.loads(message.body), ["qc-off", "ruled-out"]
    assert body.pop("time").endswith("Z")
    assert body == {
        **{"format": 1, "id": message.extra["webhook-id"], "result_id": 1},
        **{"slide": "S1_A.svs", "accession": "S1", "scanner_model": "GT450"},
        **{"correction": False, "corrects": None, "status": "scored", "reason": ""},
        "calls": {
            "isMSIH": {"call": "MSS-AI", "score": 0.01, "threshold": 0.25}
            | {"threshold_site": "Leeds", "threshold_scanner": "bench 2"}
        },
        "provenance": {"bundle": "abc"},
        "reason_codes": codes,
        "case": {
            **{"accession": "S1", "status": "scored", "provisional": False},
            **{"reason": "", "reason_codes": codes},
            "calls": {"isMSIH": {"call": "MSS-AI", "highest_score": 0.01, "pooled_score": 0.01}},
            "slides": [{"id": 1, "slide": "S1_A.svs", "status": "scored"}],
        },
    }
    signed = f"{message.id}.{message.extra['webhook-timestamp']}.".encode() + message.body
    signature = base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    assert message.extra["webhook-signature"] == f"v1,{signature}"


@pytest.mark.parametrize(
    "rest",
    [
        "a|b^c~d\\e&f",
        "\rOBX|9|ST|isMSIH_CALL||MSS-AI||||||F\r\n",
        "\x1c\r\x0bMSH|^~\\&|\x00",
        "Müller 大腸 🔬\x85\u2028",
        "\\F\\ \\X0D\\ \\.br\\ \\",
    ],
)
def test_delimiters_in_a_slide_name_are_escaped(harness, rest):
    harness.enqueue_result(name := f"S1_{rest}.svs", 0.9)
    harness.deliver_all()
    for [message] in (harness.webhook.received, harness.mllp.received):
        assert (message.slide, message.accession) == (name, "S1")
        assert message.calls == {"isMSIH": "Undetermined"}
    order = parse_message(message.body.decode()).oru_r01_patient_result.oru_r01_order_observation
    assert (order.obr.obr_3.value, order.obr.obr_25.value) == ("S1", "F")
    observations = [each.obx for each in order.oru_r01_observation]
    codes = [obx.obx_3.obx_3_1.value for obx in observations]
    assert codes == [
        *("SLIDE", "STATUS", "REASON", "isMSIH_CALL", "isMSIH_SCORE", "REASON_CODES"),
        *("THRESHOLD_SITE", "THRESHOLD_SCANNER", "SCANNER_MODEL"),
    ]
    assert [len(obx.obx_5) for obx in observations] == [1] * 9
    assert [obx.obx_5.value for obx in observations[3:]] == [
        *("Undetermined", "0.900000", "qc-off;above-threshold", "Leeds", "bench 2", "GT450")
    ]


def test_a_name_with_invalid_utf8_is_escaped(harness):
    harness.enqueue_result("S1_\udcff.svs")
    harness.deliver_all()
    assert harness.webhook.accepted[0].slide == harness.mllp.accepted[0].slide == "S1_\\udcff.svs"


@pytest.mark.parametrize("status", ["failed", "not-assessable"])
def test_an_unscored_slide_never_reads_as_a_negative(harness, status):
    harness.enqueue_result("S1_A.svs", status=status)
    slide_id = harness.enqueue_result("S2_A.svs")
    harness.deliver_all()
    harness.enqueue_result("S2_A.svs", status=status, supersedes=slide_id)
    harness.deliver_all()
    for receiver, cleared_calls in (
        (harness.webhook, {}),
        (harness.mllp, {"isMSIH": "Not assessed"}),
    ):
        first, _, correction = receiver.accepted
        assert (first.calls, correction.calls) == ({}, cleared_calls)
        for message in (first, correction):
            assert message.status == status
            assert b"MSS" not in message.body and b"0.01" not in message.body
    assert b'isMSIH_SCORE^^L||""||||||D' in correction.body


def test_a_correction_waits_for_what_it_corrects(harness):
    def delay_answer(receiver, accept):
        count_attempts = lambda: sum(m.slide == "S1_A.svs" for m in receiver.received)  # noqa: E731
        return lambda m: None if m.slide == "S1_A.svs" and count_attempts() < 7 else accept(m)

    harness.webhook.answer = delay_answer(harness.webhook, harness.webhook.answer)
    harness.mllp.answer = delay_answer(harness.mllp, harness.mllp.answer)
    harness.enqueue_result("S1_A.svs", supersedes=harness.enqueue_result("S1_A.svs", 0.9))
    harness.enqueue_result("S2_A.svs")
    harness.deliver_all()
    for receiver in (harness.mllp, harness.webhook):
        other, first, second = receiver.accepted
        assert other.slide == "S2_A.svs"
        assert (first.correction, first.calls["isMSIH"]) == (False, "Undetermined")
        assert (second.correction, second.calls["isMSIH"]) == (True, "MSS-AI")
        assert [m.id for m in receiver.received].index(second.id) == len(receiver.received) - 1
    assert json.loads(second.body)["corrects"] == first.id != second.id


def test_a_rejected_message_blocks_nothing_and_stays_in_the_backlog(harness):
    harness.reject_messages(
        lambda m: m.slide == "S1_A.svs" or (m.slide == "S2_A.svs" and not m.correction)
    )
    harness.enqueue_result("S1_A.svs")
    harness.enqueue_result("S2_A.svs", 0.9, supersedes=harness.enqueue_result("S2_A.svs", 0.8))
    harness.enqueue_result("S3_A.svs")
    with harness.run_senders():
        wait_until(
            lambda: harness.count_messages("waiting") == harness.count_messages("replaced") == 2
        )
    for receiver in (harness.webhook, harness.mllp):
        assert [m.slide for m in receiver.accepted] == ["S3_A.svs", "S2_A.svs"]
    problem_by_key = {(p.channel, p.slide, p.state): p for p in harness.list_problems()}
    assert problem_by_key["mllp", "S1_A.svs", "waiting"].detail == "refused: AE no such order"
    assert "422" in problem_by_key["webhook", "S2_A.svs", "replaced"].detail
    harness.reject_messages(lambda _: False)
    harness.deliver_all()
    assert [m.slide for m in harness.mllp.accepted[2:]] == ["S1_A.svs"]
    for channel in ("mllp", "webhook"):
        assert backlog.dismiss_message(
            harness.database, channel, problem_by_key["mllp", "S2_A.svs", "replaced"].id
        )
    assert not backlog.dismiss_message(
        harness.database, "mllp", problem_by_key["mllp", "S1_A.svs", "waiting"].id
    )
    assert not harness.list_problems()


def test_a_retraction_is_queued_for_a_channel_that_is_off(harness):
    slide_id = harness.enqueue_result("S1_A.svs")
    harness.deliver_all()
    harness.delivery = DeliveryRouter(accession=PATTERN)
    harness.enqueue_result("S1_A.svs", 0.9, supersedes=slide_id)
    harness.enqueue_result("S2_A.svs")
    harness.configure(PATTERN)
    harness.deliver_all()
    for receiver in (harness.webhook, harness.mllp):
        assert [m.calls["isMSIH"] for m in receiver.accepted] == ["MSS-AI", "Undetermined"]


def test_a_slide_without_an_accession_has_only_its_latest_message_held(harness):
    harness.enqueue_result("H7_A.svs", 0.9, supersedes=harness.enqueue_result("H7_A.svs"))
    harness.deliver_all()
    assert not harness.webhook.received + harness.mllp.received
    assert [(p.slide, p.state) for p in harness.list_problems()] == [("H7_A.svs", "held")] * 2


@pytest.mark.parametrize(
    ("pattern", "name", "accession"),
    [
        (r"(S\d{3}).*", "S123_A.svs", "S123"),
        (r"(S\d{3}).*", "S1234_A.svs", None),
        (r".*(\d{3})\.svs", "1234.svs", None),
        (r"(S\d{3}).*", "copy of S123.svs", None),
        (r"(?P<accession>\d{3})(\d\d)\.svs", "12301.svs", "123"),
        (r"(S\d+)?_.*", "_A.svs", None),
        (r"(.*)_.*", '""_A.svs', None),
        (r"(.*)_.*", "S1\r_A.svs", None),
    ],
)
def test_accession_extraction(pattern, name, accession):
    assert DeliveryRouter(accession=pattern).find_accession(name) == accession


def test_a_result_that_is_rolled_back_is_not_sent(harness):
    result = SlideResult.from_failure("S1_A.svs", "damaged")
    summary = summarise_case("S1", decide_case([result]), [], provisional=False)
    slide = SimpleNamespace(id=1, result_id=1, is_pending=False, modification_time=None)
    with pytest.raises(OSError, match="disk full"), harness.database.begin_transaction():
        harness.delivery.enqueue_result(harness.database, slide, result, summary)
        assert harness.count_messages("waiting") == 2
        raise OSError("disk full")
    assert harness.count_messages("waiting") == 0


def test_a_database_error_only_delays_delivery(harness):
    harness.enqueue_result("S1_A.svs")
    harness.database.execute(
        "CREATE TRIGGER full BEFORE UPDATE ON outbox BEGIN SELECT RAISE(FAIL, ''); END"
    )
    with harness.run_senders():
        wait_until(lambda: len(harness.webhook.accepted) > 1)
        harness.database.execute("DROP TRIGGER full")
        wait_until(lambda: not harness.count_messages("waiting"))
    assert len({m.id for m in harness.webhook.accepted}) == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mllp": "127.0.0.1:2575"}, "needs --accession"),
        ({"mllp": "127.0.0.1", "accession": "(.*)"}, "HOST:PORT"),
        ({"mllp": "127.0.0.1:99999", "accession": "(.*)"}, "HOST:PORT"),
        ({"mllp": "127.0.0.1:2575", "accession": "S.*"}, "one group"),
        ({"mllp": "127.0.0.1:2575", "accession": "(S"}, "regular expression"),
        ({"webhook": "127.0.0.1/results"}, "http or https"),
        ({"webhook": "http://me:word@127.0.0.1/"}, "password"),
        ({"webhook": "http://127.0.0.1/", "secret": "short"}, "base64"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, cause):
    with pytest.raises(StainlineError, match=cause):
        DeliveryRouter(**settings)


def test_the_secret_comes_from_a_file_or_the_environment(tmp_path, harness, run_cli, monkeypatch):
    routers, file = [], tmp_path / "secret"
    monkeypatch.setattr(server, "run_service", lambda _, s, __: routers.append(s.delivery))
    command = ("serve", "bundle", "-o", tmp_path)
    hook = ("--webhook", harness.webhook.url)
    file.write_text("\n")
    run_cli(*command, *hook, "--webhook-secret-file", file, exit_code=2)
    file.write_text(SECRET + "\n")
    run_cli(*command, *hook, "--webhook-secret-file", file)
    monkeypatch.setenv("STAINLINE_WEBHOOK_SECRET", SECRET)
    run_cli(*command, *hook)
    run_cli(*command)
    assert [[channel.signing_key for channel in each.channels] for each in routers] == [
        [KEY],
        [KEY],
        [],
    ]
    for harness.delivery in routers[1:]:
        harness.enqueue_result("no accession.svs")
        harness.deliver_all()
    assert [m.accession for m in harness.webhook.received] == [None]
