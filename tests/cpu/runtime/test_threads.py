"""Living inside someone else's process: threads, forks, signals and the exit."""

import signal
import time

import pytest

from support import processes


def test_many_threads_compile_call_share_a_layer_and_release_at_once(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import faltung
        layer = faltung.Conv(np.ones((16, 16, 3), "f4"), algorithm="exact")
        sys.setswitchinterval(1e-5)

        def work(number):
            for turn in range(15):
                convolve(1 + number % 3, 3000 + 7 * turn)
                assert (layer(np.full((1, 16, 3000 + number), number, "f4")) == 48 * number).all()
                faltung.release_workspace()

        list(ThreadPoolExecutor(8).map(work, range(8)))
    """
    processes.run(script, FALTUNG_CACHE_DIR=tmp_path)


def test_a_child_forked_after_use_has_workers_of_its_own():
    processes.run("""
        def child():
            convolve(length=100_000)
            assert threading.active_count() == 2
            in_child(convolve)

        convolve(length=100_000)
        in_child(child)
        convolve()
    """)


@pytest.mark.parametrize("array", ["np.asarray", "__import__('torch').from_numpy"], ids=["numpy", "torch"])
def test_a_fork_during_another_threads_calls_and_compilations(array, tmp_path):
    script = f"""
        array = {array}
        convolve(array=array)

        def busy():
            for turn in range(10**9):
                convolve(1 + turn % 4, 20_000, array)
                if done.is_set():
                    return

        def child():
            import faltung
            x, w = array(np.ones((1, 16, 20_000), "f4")), array(np.ones((16, 16, 3), "f4"))
            assert (np.asarray(faltung.conv(x, w, algorithm="exact")) == 48).all()

        done, thread = threading.Event(), threading.Thread(target=busy, daemon=True)
        thread.start()
        for _ in range(8):
            time.sleep(0.03)
            in_child(child)
        # PyTorch aborts if Python exits while a daemon thread is inside one of its operators.
        done.set()
        thread.join()
    """
    processes.run(script, FALTUNG_CACHE_DIR=tmp_path, OMP_NUM_THREADS=2)


def test_a_first_import_in_a_child_forked_after_pytorch_used_its_threads():
    script = """
        import torch
        torch.ones(4_000_000).exp()

        def child():
            import faltung
            convolve(length=50_000)
            # PyTorch's own operators would hang here, so the result is checked in NumPy.
            x, w = torch.from_numpy(np.ones((1, 16, 50_000), "f4")), np.ones((16, 16, 3), "f4")
            assert (faltung.conv(x, w, algorithm="exact").numpy() == 48).all()

        in_child(child)
    """
    processes.run(script, OMP_NUM_THREADS=2)


def test_pytorch_may_be_imported_after_use_and_then_lends_its_threads():
    script = """
        convolve(length=50_000)
        import torch
        from faltung.cpu.runtime import threads
        convolve(length=50_000, array=torch.from_numpy)
        assert threads.openmp_entry() or sys.platform != "linux"
    """
    processes.run(script, OMP_NUM_THREADS=2)


def test_a_thread_with_a_small_stack_compiles_and_calls(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import faltung.cpu
        threading.stack_size(128 << 10)
        ThreadPoolExecutor(1).submit(convolve, 5, 50_000).result()
    """
    processes.run(script, FALTUNG_CACHE_DIR=tmp_path)


LONG_CALLS = {
    "forward": "conv(ones(512, 512, 5000), ones(32, 512, 1000), algorithm='exact')",
    "weight gradient": "conv_grad_weight(*[ones(4096, 64, 512, 512)] * 2, (64, 64, 3, 3), padding=1)",
    "one long sum": "conv_grad_weight(*[ones(10**5, 1, 10**6)] * 2, (1, 1, 63), padding=31)",
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_a_call_that_would_take_minutes_and_the_library_goes_on(name):
    """The signal is sent once native code runs. The wait for the answer only guards against a hang."""
    process = processes.start(f"""
        import signal
        import faltung
        from faltung.cpu.runtime import native
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ones = lambda *shape: np.broadcast_to(np.ones(shape[-1], "f4"), shape)
        launcher, launch = native.launcher, native.launcher()

        def announce():
            native.launcher = launcher
            print("running", flush=True)
            return launch

        native.launcher = announce
        try:
            faltung.{LONG_CALLS[name]}
        except KeyboardInterrupt:
            convolve()
            print("interrupted")
    """)
    process.stdout.readline()
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert processes.finish(process, timeout=20) == "interrupted"


def test_the_process_exits_cleanly_while_a_daemon_thread_is_in_a_call():
    processes.run("""
        convolve(length=200_000)
        threading.Thread(target=lambda: [convolve(length=200_000) for _ in range(10**6)], daemon=True).start()
        time.sleep(0.1)
    """)


def test_idle_workers_sleep():
    processes.run("""
        convolve(length=200_000)
        (worker,) = set(threading.enumerate()) - {threading.current_thread()}
        clock, readings = time.pthread_getcpuclockid(worker.ident), [-1]
        while len(readings) < 100 and readings[-1] != (now := time.clock_gettime(clock)):
            readings.append(now)
            time.sleep(0.2)
        assert len(readings) < 100
    """)


def test_small_calls_and_a_count_of_one_start_no_thread():
    processes.run("""
        import faltung
        convolve(length=8)
        faltung.set_num_threads(1)
        convolve(length=200_000)
        assert threading.active_count() == 1
    """)
