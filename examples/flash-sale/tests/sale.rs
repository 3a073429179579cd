//! The demo on a server of the user's.

use std::process::Command;

use dlock_testkit::{Deployment, Options, Server, Topology};

const PASSWORD: &str = "open-sesame";

fn sells_exactly_and_leaves_no_trace(topology: Topology) -> anyhow::Result<()> {
    let options = Options::default().server(Server::builder().password(PASSWORD));
    let deployment = Deployment::start_with(topology, &options)?;
    let primaries = deployment.primaries()?;
    assert!(primaries.iter().any(|it| it.query::<()>(&["SET", "stock", "mine"]).is_ok()));

    let mut demo = Command::new(env!("CARGO_BIN_EXE_dlock-demo"));
    let output = demo.env("DLOCK_DEMO_URL", &deployment.urls()[0]).output()?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(output.status.success(), "{said}");
    assert_eq!(said.matches("EXACT").count(), 2, "{said}");
    assert!(!said.contains(PASSWORD), "{said}");
    assert_eq!(deployment.keys("*")?, ["stock"]);
    Ok(())
}

#[test]
fn under_sentinel() -> anyhow::Result<()> {
    sells_exactly_and_leaves_no_trace(Topology::Sentinel)
}

#[test]
fn in_a_cluster() -> anyhow::Result<()> {
    sells_exactly_and_leaves_no_trace(Topology::Cluster)
}
