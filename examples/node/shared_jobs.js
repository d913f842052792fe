// Two workers share a subscription, and take turns at six jobs.
import { connect, tag } from "./common.js";

const jobs = `${tag}/jobs`;

const workers = { A: await connect("worker-a"), B: await connect("worker-b") };
for (const worker of Object.values(workers)) {
  await worker.subscribeAsync(`$share/workers/${jobs}`, { qos: 1 });
}

const dispatcher = await connect("dispatcher");
for (let number = 1; number <= 6; number++) {
  await dispatcher.publishAsync(jobs, `job ${number}`, { qos: 1 });
}
await dispatcher.endAsync();

for (const [name, worker] of Object.entries(workers)) {
  for (let count = 0; count < 3; count++) {
    const job = await worker.receive();
    console.log(`worker ${name} got ${job.payload}`);
  }
}
await Promise.all([workers.A.endAsync(), workers.B.endAsync()]);
