"""Several Python threads, forks, Ctrl-C and the interpreter's exit."""

from concurrent.futures import ThreadPoolExecutor

import shoestring
from programs import run_program
from samples import model_pair


def test_threads_that_share_objects_get_what_one_thread_gets():
    new, old = model_pair()

    def run(threads):
        sender, publisher = shoestring.Sender(ratio=20), shoestring.Publisher(old, ratio=20)
        total = shoestring.Aggregator(old)

        def work(_):
            sender._set_budget(3000, "best", {})
            total.add(data := shoestring.pack(new, old, ratio=20))
            publisher.publish(new)
            return sender.pack(new, old), shoestring.fingerprint(shoestring.unpack(data, old))

        with ThreadPoolExecutor(threads) as pool:
            results = sorted(pool.map(work, range(24)))
        return results, sender.save(), publisher.save(), shoestring.fingerprint(total.finish())

    assert run(6) == run(1)


def test_a_forked_child_works_or_says_why_not():
    outcomes = run_program("""
        import os, threading, numpy as np, shoestring

        model = [np.random.default_rng(0).standard_normal((600, 600), np.float32)]
        idle, busy = (shoestring.Sender(ratio=50, threads=2) for _ in range(2))
        wanted = shoestring.pack(model, ratio=50, threads=2)

        def go_on():
            while True:
                busy.pack(model)

        threading.Thread(target=go_on, daemon=True).start()
        for _ in range(8):
            if os.fork() == 0:
                assert idle.pack(model) == wanted
                try:
                    busy.pack(model)
                    print("worked", flush=True)
                except shoestring.Error as error:
                    print("forked" if "forked" in str(error) else error, flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """).split()
    assert len(outcomes) == 8
    assert set(outcomes) <= {"worked", "forked"}


def test_the_interpreter_may_exit_while_daemon_threads_pack():
    said = run_program("""
        import threading, time, numpy as np, shoestring

        def go_on(model):
            while True:
                shoestring.unpack(shoestring.pack(model, ratio=4))

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        for _ in range(3):
            threading.Thread(target=go_on, args=[[np.eye(200)]], daemon=True).start()
        time.last_to_go = SlowToGo()
        time.sleep(0.2)
        print("ended")
    """)
    assert said == "ended\n"


def test_ctrl_c_stops_a_call_in_the_middle():
    said = run_program("""
        import os, signal, threading, numpy as np, shoestring

        signal.signal(signal.SIGINT, signal.default_int_handler)
        row = np.random.default_rng(0).standard_normal(2**18, np.float32)
        vast = np.lib.stride_tricks.sliding_window_view(row, 2**17)
        sender = shoestring.Sender(ratio=1000, threads=2)
        before = sender.save()
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            sender.pack([vast])
        except KeyboardInterrupt:
            print("stopped", sender.save() == before)
    """)
    assert said == "stopped True\n"


def test_a_ctrl_c_that_is_too_late_to_stop_a_call_comes_after_it():
    said = run_program("""
        import ctypes, itertools, operator, signal, time, numpy as np, shoestring

        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = [np.random.default_rng(0).standard_normal((50, 50), np.float32)]
        sender = shoestring.Sender(ratio=10)
        views = shoestring._arrays.to_core(model), None, {}
        # No bytecode runs between these two, so the signal is pending all through the call.
        calls = (ctypes.PyDLL(None)["raise"], signal.SIGINT), (sender._sender.pack, *views)
        results = []
        try:
            results.extend(itertools.starmap(operator.call, calls))
            results.append("went on")
            time.sleep(100)
        except KeyboardInterrupt:
            print(results[1] == shoestring.pack(model, ratio=10), results[2])
    """)
    assert said == "True went on\n"


def test_a_handler_of_ones_own_may_save_the_object_that_was_busy():
    said = run_program("""
        import os, signal, threading, numpy as np, shoestring

        model = [np.random.default_rng(0).standard_normal((4000, 4000), np.float32)]
        sender, saved = shoestring.Sender(ratio=8, threads=1), []
        signal.signal(signal.SIGINT, lambda *_: saved.append(sender.save()))
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        while not saved:
            sender.pack(model)
        print(len(saved))
    """)
    assert said == "1\n"
