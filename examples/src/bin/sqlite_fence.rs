//! A database row that remembers the highest token, and so refuses a holder that has been overtaken.

use std::time::Duration;

use dlock::blocking::Block;
use dlock_examples::Redis;
use rusqlite::Connection;

/// Returns whether the write was accepted. `<=` lets one holder write more than once.
fn set_balance(database: &Connection, balance: i64, token: u64) -> rusqlite::Result<bool> {
    let sql = "UPDATE account SET balance = ?1, token = ?2 WHERE id = 7 AND token <= ?2";
    Ok(database.execute(sql, (balance, token))? == 1)
}

fn main() -> anyhow::Result<()> {
    let database = Connection::open_in_memory()?;
    database.execute_batch(
        "CREATE TABLE account (id INTEGER PRIMARY KEY, balance INTEGER, token INTEGER);
         INSERT INTO account VALUES (7, 100, 0);",
    )?;
    let redis = Redis::find()?;
    let account = redis.builder().connect_blocking()?.mutex("account:7");

    // A short fixed lease stands in for a process that is paused for longer than its lease.
    let paused = account.lock().fixed_lease(Duration::from_millis(200)).block()?;
    let next = account.lock().block()?;
    println!("the new holder's write is accepted: {}", set_balance(&database, 80, next.token())?);
    println!(
        "the paused holder's write is accepted: {}",
        set_balance(&database, 90, paused.token())?
    );

    let balance: i64 = database.query_row("SELECT balance FROM account", (), |row| row.get(0))?;
    println!("the balance is {balance}");
    Ok(())
}
