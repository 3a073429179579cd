//! Many locks. Each test has a process of its own, so as not to crowd a shared executor.

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE, own_process => [
        one_failing_key_leaves_ten_thousand_others_held,
        a_hundred_thousand_names_leave_two_keys,
    ]]
}

async fn one_failing_key_leaves_ten_thousand_others_held(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?.with_lease(5 * SHORT_LEASE);
    let (locks, mut guards) = (cx.connect().await?, Vec::new());
    for hundreds in 0..100 {
        let names = (0..100).map(|number| (100 * hundreds + number).to_string());
        guards.push(locks.multi(names).lock().await?);
    }
    let spoiled = locks.mutex("spoiled").lock().await?;
    cx.server().query::<()>(&["SET", &cx.lock_key("spoiled"), "not a lock"])?;

    soon("the spoiled lock is lost", spoiled.lost()).await?;
    sleep(A_WHILE).await;
    assert!(guards.iter().all(|guard| guard.is_held()));
    assert_eq!(cx.keys()?.len(), 10_001);
    Ok(())
}

async fn a_hundred_thousand_names_leave_two_keys(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.connect().await?;
    let first = Primitive::Mutex.on(&locks, "0").warm_up().await?;
    for thousands in 0..100 {
        let names = (0..1000).map(|number| (1000 * thousands + number).to_string());
        drop(locks.multi(names).lock().await?);
    }
    cx.wait_until_no_keys().await?;
    assert_eq!(cx.server().keys("*")?, [cx.unique("term"), cx.unique("token")]);
    assert!(locks.mutex("0").lock().await?.token() > first);
    Ok(())
}
