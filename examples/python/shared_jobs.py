"""Two workers share a subscription, and take turns at six jobs."""

from common import TAG, Client

JOBS = f"{TAG}/jobs"

with Client("worker-a") as a, Client("worker-b") as b, Client("dispatcher") as dispatcher:
    workers = {"A": a, "B": b}
    for worker in workers.values():
        worker.subscribe(f"$share/workers/{JOBS}")

    for number in range(1, 7):
        dispatcher.publish(JOBS, f"job {number}")

    for name, worker in workers.items():
        for _ in range(3):
            print(f"worker {name} got {worker.receive().payload.decode()}")
