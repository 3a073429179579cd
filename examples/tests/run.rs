//! Runs every example, and checks what it prints.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use dlock::blocking::Block;
use dlock_testkit::{Server, Worker, wait_until};

const PATIENCE: Duration = Duration::from_secs(40);

macro_rules! examples {
    ($($name:ident prints $expected:literal;)*) => {$(
        #[test]
        fn $name() {
            let path = env!(concat!("CARGO_BIN_EXE_", stringify!($name)));
            let output = Command::new(path).env_remove("DLOCK_URL").output().unwrap();
            assert!(output.status.success(), "{output:?}");
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(printed.ends_with(concat!($expected, "\n")), "{printed}");
        }
    )*};
}

examples! {
    async_std_worker prints "10 jobs ran for 20 deliveries";
    blocking prints "3 backups ran, one at a time";
    election prints "node a leads\nnode b leads";
    fair_mutex prints "customer 1\nserving customer 2\nserving customer 3";
    hold_limits prints "step 3 is done\nthe import hangs\nits hold ended: MaxHold\nthe next import starts";
    latch prints "b is done, 1 to go\nshard c is done, 0 to go\nbuilding the index";
    multi_lock prints "100 transfers one way and 100 the other";
    mutex prints "2 times, as \"order 17\"\nthe next holder's token is higher: true";
    once prints "is down\ndelivery 2: Ran(\"charged\")\ndelivery 3: DoneBefore";
    once_result prints "100 callers got \"page\", which was rendered 1 time";
    partitions prints "one worker has [12]\nthree have [4, 4, 4]\ntwo have [6, 6]";
    pool prints "6 jobs ran, on the GPUs {\"a\", \"b\"}";
    plain_lock prints "Python has the lock: false";
    rwlock prints "downgrade: true\na writer gets in after the downgrade: false";
    semaphore prints "2 permits are left\na third big export may start: false\nonce the first is done: true";
    sqlite_fence prints "the paused holder's write is accepted: false\nthe balance is 80";
    ticket prints "50 seats are free after it is returned\nthe ticket works a second time: false";
}

fn buy(address: &str) -> std::io::Result<String> {
    let (mut stream, mut response) = (TcpStream::connect(address)?, String::new());
    stream.write_all(b"POST /buy HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut response)?;
    Ok(response)
}

#[test]
fn axum_sale_sells_exactly_its_stock_and_leaves_the_queue_on_sigterm() -> anyhow::Result<()> {
    let server = Server::start()?;
    let shop = Worker::spawn(
        Command::new(env!("CARGO_BIN_EXE_axum_sale")).env("DLOCK_URL", server.url()),
    )?;
    let url = shop.read_line(PATIENCE)?;
    let address = url.trim_start_matches("http://").trim_end_matches("/buy");
    let orders = || (0..15).filter(|_| buy(address).unwrap().contains("200 OK")).count();
    let sold: usize = std::thread::scope(|scope| {
        let buyers: Vec<_> = (0..8).map(|_| scope.spawn(orders)).collect();
        buyers.into_iter().map(|buyer| buyer.join().unwrap()).sum()
    });
    assert_eq!(sold, 100);

    let sale =
        dlock::builder(server.url()).prefix("dlock-example:").connect_blocking()?.mutex("{sale}");
    let _guard = sale.lock().block()?;
    let waiters = || sale.status().block().unwrap().waiters.len();
    let address = address.to_owned();
    let waiting = std::thread::spawn(move || buy(&address));
    wait_until("the request waits", PATIENCE, || Ok(waiters() == 1))?;
    shop.terminate()?;
    assert!(shop.wait(PATIENCE)?.success());
    assert!(waiting.join().unwrap()?.contains("503"));
    assert_eq!(waiters(), 0);
    Ok(())
}
