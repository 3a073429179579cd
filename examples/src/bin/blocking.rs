//! Plain threads take turns at a backup, with no async runtime.

use dlock::blocking::Block;
use dlock_examples::Redis;

fn main() -> anyhow::Result<()> {
    let redis = Redis::find()?;
    let backup = redis.builder().connect_blocking()?.mutex("backup");
    let back_up = |backup: dlock::Mutex| backup.lock().block()?.release().block();

    let threads: Vec<_> =
        (0..3).map(|_| backup.clone()).map(|it| std::thread::spawn(move || back_up(it))).collect();
    let done = threads.into_iter().filter_map(|thread| thread.join().ok()?.ok()).count();
    println!("{done} backups ran, one at a time");
    Ok(())
}
