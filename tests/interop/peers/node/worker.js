// Runs node-redlock for the harness, in one task. See benches/src/protocol.rs.

"use strict";

const readline = require("node:readline");
const { Redis } = require("ioredis");
const Redlock = require("redlock");

const LEASE_MS = 30000;

/**
 * @typedef {{addresses: string[], store: string, retry_ms: number | null}} Connect
 * @typedef {{target: {name: string}, section: "empty" | "yield" | "stock", stock_key: string, duration_ms: number}} Cycle
 */

/** @param {number[][] | null} value */
function reply(value) {
  console.log(JSON.stringify(value));
}

/**
 * @param {Connect} connect
 * @param {Cycle} cycle
 * @returns {Promise<number[]>} when it asked, entered and left, turn after turn
 */
async function takeTurns(connect, cycle) {
  const store = new Redis(connect.store);
  const servers = connect.addresses.map((address) => new Redis(address));
  const pace = connect.retry_ms ? { retryDelay: connect.retry_ms, retryJitter: connect.retry_ms } : {};
  const redlock = new Redlock(servers, pace);
  const start = performance.now();
  /** @type {number[]} */
  const stamps = [];
  const mark = () => stamps.push(Math.round((performance.now() - start) * 1e6));
  while (performance.now() - start < cycle.duration_ms) {
    mark();
    const lock = await redlock.lock(cycle.target.name, LEASE_MS).catch(ignoreLockError);
    if (!lock) {
      stamps.pop();
      continue;
    }
    mark();
    if (cycle.section === "stock") {
      await store.set(cycle.stock_key, Number(await store.get(cycle.stock_key)) - 1);
    }
    mark();
    // A hold that was won on a bare majority can fail to find one at its release.
    await lock.unlock().catch(ignoreLockError);
  }
  [store, ...servers].forEach((client) => client.disconnect());
  return stamps;
}

/** @param {Error} error */
function ignoreLockError(error) {
  if (error.name !== "LockError") {
    throw error;
  }
}

async function main() {
  /** @type {Connect | undefined} */
  let connect;
  for await (const line of readline.createInterface({ input: process.stdin })) {
    reply(null);
    if (connect) {
      reply([await takeTurns(connect, JSON.parse(line))]);
    } else {
      connect = JSON.parse(line);
    }
  }
}

main();
