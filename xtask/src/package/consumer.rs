//! A user's program. It takes a lock, and checks that the command in its argument respects it.

use std::process::Command;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = dlock_testkit::Server::start()?;
    let program = std::env::args().nth(1).ok_or("no path to the dlock command")?;
    let run =
        || Command::new(&program).args(["--url", &server.url(), "run", "-n", "x", "true"]).status();

    let guard = dlock::connect(server.url()).await?.mutex("x").lock().await?;
    assert_eq!(run()?.code(), Some(1), "the command ran although the lock was held");
    guard.release().await?;
    assert!(run()?.success(), "the command failed although the lock was free");
    Ok(())
}
