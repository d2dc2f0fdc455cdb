"""Settings, profiles and the choice of device."""

import dataclasses
import os

import pytest

from keras_gpubackend.errors import DeviceWarning
from keras_gpubackend.runtime import limits, selection, settings
from keras_gpubackend.target.profile import DeviceProfile
from tests.support.rig import in_own_process, listed, python

KNOWN = limits.known_devices()
LARGE = DeviceProfile(
    "host",
    family="cpu",
    max_group=4096,
    argument_bytes=8192,
    max_arguments=255,
    exact_division=True,
    denormals=True,
    memory_bytes=2**40,
    max_buffer_bytes=2**40,
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1", True),
        (" True ", True),
        ("'yes'", True),
        ("ON", True),
        ("0", False),
        ("", False),
        ("false", False),
    ],
)
def test_a_switch_is_read_as_people_type_it(monkeypatch, text, value):
    monkeypatch.setenv("GPUBACKEND_STRICT", text)
    monkeypatch.setenv("GPUBACKEND_SYNC", text)
    assert (settings.strict(), settings.sync()) == (value, value)


def test_a_switch_that_is_neither_on_nor_off_is_an_error(monkeypatch):
    monkeypatch.setenv("GPUBACKEND_SYNC", "maybe")
    with pytest.raises(ValueError, match="GPUBACKEND_SYNC is 'maybe'"):
        settings.sync()


def test_a_device_and_a_profile_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("GPUBACKEND_DEVICE", " OpenCL:0")
    monkeypatch.setenv("GPUBACKEND_PROFILE", "Mali T628 ")
    device = selection.current_device()
    assert (device.label, device.profile.family) == ("opencl:0", "mobile")
    monkeypatch.setenv("GPUBACKEND_PROFILE", "mali_t628")
    assert selection.current_device() is device
    monkeypatch.setenv("GPUBACKEND_PROFILE", "mali-t999")
    with pytest.raises(ValueError, match=r"mali-t999.*one of mali-t628, "):
        selection.current_device()


@pytest.mark.parametrize("name", ["opencl:99", "cuda:99", "voodoo", "opencl:-1", "?"])
def test_a_wrong_name_gets_the_list_of_devices(name):
    with pytest.raises(ValueError, match=r"No device matches.*opencl:0 \(.*reference"):
        selection.open_device(name)


@pytest.fixture
def machine(monkeypatch):
    """Pretend that known devices are present. Return a function from a name to the label that it picks."""

    def install(opencl, cuda=()):
        for api, keys in (("opencl", opencl), ("cuda", cuda)):
            found = []
            for index, key in enumerate(keys):
                profile = (
                    dataclasses.replace(LARGE, compute_units=64)
                    if key == "cpu"
                    else limits.profile_of(KNOWN[key])
                )
                driver = listed(dataclasses.replace(profile, api=api), is_gpu=key != "cpu")
                found.append(selection.Found(f"{api}:{index}", driver))
            monkeypatch.setitem(selection._discovered, api, (found, ""))
        return lambda name: selection.candidates(settings.tidy(name))[0].label

    return install


def test_of_two_devices_with_one_name_the_stronger_is_the_default(machine):
    pick = machine(["cpu", "mali-t628-2core", "mali-t628"])
    assert {pick(name) for name in ("", "Mali-T628", "mali t628", "gpu", "GPU:0", "/GPU:0", "opencl")} == {
        "opencl:2"
    }
    assert [pick(name) for name in ("gpu:1", "opencl:1", "opencl 1", "CPU")] == ["opencl:1"] * 3 + [
        "opencl:0"
    ]


def test_a_card_beats_an_integrated_gpu_and_cuda_beats_opencl_for_one_card(machine):
    pick = machine(["intel-hd630", "amd-rx5500xt"])
    assert (pick(""), pick("Intel HD Graphics")) == ("opencl:1", "opencl:0")
    pick = machine(["intel-hd630", "tesla-k80"], cuda=["tesla-k80"])
    assert pick("") == pick("k80") == "cuda:0"


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("RK3588", "mali-g610"),
        ("rk3399", "mali-t860"),
        ("Odroid XU4", "mali-t628"),
        ("Radeon RX 7900 XTX", "rx-7900xtx"),
    ],
)
def test_a_board_or_a_full_name_stands_for_a_profile(name, key):
    assert limits.known_device(name) == key


def test_every_name_of_a_profile_means_that_one():
    for key, report in KNOWN.items():
        assert {limits.known_device(name) for name in (key, report["known_as"], *report["boards"])} == {key}


@pytest.mark.parametrize(
    ("key", "teraflops", "on_matrix_units"),  # As their makers state them.
    [
        ("tesla-t4", 8.1, 65),
        ("a100", 19.5, 312),
        ("rtx-4060", 15.1, 30),
        ("amd-rx5500xt", 5.2, 0),
        ("rx-7900xtx", 61, 123),
        ("arc-a770", 19.7, 157),
        ("apple-m1", 2.6, 0),
    ],
)
def test_units_and_clock_give_the_published_rates(key, teraflops, on_matrix_units):
    peak = limits.published(key).peak
    assert (peak.flops / 1e12, peak.matrix_flops / 1e12) == pytest.approx((teraflops, on_matrix_units), 0.01)
    assert limits.imitate(LARGE, key).peak == peak


def test_the_most_shared_memory_follows_the_capability_and_is_capped_by_the_real_card():
    h100, t4 = map(limits.published, ("h100", "tesla-t4"))
    assert (h100.most_local_bytes, t4.most_local_bytes) == (227 * 1024, 64 * 1024)
    for real, key in ((h100, "tesla-t4"), (t4, "h100")):
        assert limits.imitate(real, key).most_local_bytes == t4.most_local_bytes


def choose_with_no_device():
    with pytest.warns(
        DeviceWarning, match=r"reference.*/etc/OpenCL/vendors.*RUSTICL_ENABLE.*doctor"
    ) as caught:
        assert selection.current_device() is selection.current_device() is None
    assert len(caught) == 1
    with pytest.raises(ValueError, match="pocl-opencl-icd"):
        selection.open_device("opencl:0")


def test_with_no_device_the_reference_is_used_after_one_warning(tmp_path):
    in_own_process(choose_with_no_device, OCL_ICD_VENDORS=tmp_path, CUDA_VISIBLE_DEVICES="")


def test_the_reference_needs_no_pyopencl():
    program = "import sys; sys.modules['pyopencl'] = None; "
    program += "from tests.support import rig; print(rig.selection.current_device())"
    assert python("-c", program, GPUBACKEND_DEVICE="Reference").stdout == f"None{os.linesep}"
    assert "pip install pyopencl" in python("-c", program, CUDA_VISIBLE_DEVICES="").stderr


def test_each_known_device_gets_the_family_of_its_kind():
    desktop = {key for key in KNOWN if limits.imitate(LARGE, key).family == "desktop"}
    assert desktop == {
        "intel-hd630",
        "amd-rx5500xt",
        "apple-m1",
        "h100",
        "rtx-4060",
        "a100",
        "arc-a770",
        "rx-7900xtx",
    } | {key for key in KNOWN if key.startswith(("jetson", "tesla"))}
    assert len(KNOWN) == 25
    assert all(limits.imitate(LARGE, key).vector_width == (1 if key in desktop else 4) for key in KNOWN)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (
            "mali-t628",
            {"max_group": 256, "local_bytes": 0, "argument_bytes": 1024, "max_buffer_bytes": 522586112},
        ),
        ("h100", {"compute_units": 132, "max_buffer_bytes": 85045477376, "exact_division": True}),
        ("mali-g71", {"max_group": 256}),  # One axis allows less than the group.
        ("mali-g52", {"max_group": 384, "max_arguments": 128}),
        ("mali-g610", {"exact_division": False, "denormals": True}),
        ("panfrost-g57", {"exact_division": False, "denormals": False}),  # Not known.
        ("tesla-k80", {"exact_division": True, "denormals": True}),
        ("intel-hd630", {"max_arguments": 255, "exact_division": True, "denormals": True}),
        ("apple-m1", {"max_arguments": 255, "exact_division": True, "denormals": False}),
        ("videocore-iv", {"max_group": 12, "local_bytes": 0, "argument_bytes": 256, "pointer_bytes": 4}),
        ("adreno-304", {"max_group": 256, "local_bytes": 8192}),
    ],
)
def test_an_imitated_device_has_its_own_limits(key, expected):
    assert expected.items() <= dataclasses.asdict(limits.imitate(LARGE, key)).items()


@pytest.mark.parametrize(
    "real", [DeviceProfile(), limits.profile_of(KNOWN["adreno-304"]), limits.profile_of(KNOWN["apple-m1"])]
)
def test_no_imitated_limit_is_above_the_real_one(real):
    for key in KNOWN:
        profile = limits.imitate(real, key)
        for limit in (
            "max_group",
            "local_bytes",
            "argument_bytes",
            "max_arguments",
            "memory_bytes",
            "max_buffer_bytes",
        ):
            assert getattr(profile, limit) <= getattr(real, limit)
        assert profile.argument_bytes // profile.pointer_bytes * real.pointer_bytes <= real.argument_bytes
        assert profile.family == "mobile" or profile.local_bytes >= 2**14


def test_a_device_that_answers_nothing_or_is_unknown_gets_the_safe_profile():
    assert limits.profile_of({}) == DeviceProfile(missing_types=("float64",))
    profile = limits.profile_of({**KNOWN["amd-rx5500xt"], "name": "Novel 9000", "vendor": "Newcomer"})
    assert (profile.family, profile.local_bytes, profile.max_group) == ("mobile", 0, 64)


def test_a_desktop_card_keeps_its_tiles_under_rusticl_but_not_without_a_size_for_them():
    report = {**KNOWN["amd-rx5500xt"], "local_mem_type": "global"}
    assert limits.profile_of(report).family == "desktop"
    del report["local_mem_size"]
    assert (limits.profile_of(report).family, limits.profile_of(report).local_bytes) == ("mobile", 0)
