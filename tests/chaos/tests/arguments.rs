//! The command refuses what it cannot do before it starts any server.

use std::process::Command;

#[test]
fn bad_arguments_are_refused_by_name() -> std::io::Result<()> {
    let cases: [(&[&str], &str); 6] = [
        (&["--minutes", "0"], "above 0"),
        (&["--topology", "ring"], "no topology"),
        (&["--self-check", "--replicas", "1"], "cannot be used with"),
        (&["--table", "--minutes", "1"], "cannot be used with"),
        (&["--lease", "0"], "not in 1..=10"),
        (&["--server", "no-such-server"], "no-such-server"),
    ];
    for (arguments, complaint) in cases {
        let output = Command::new(env!("CARGO_BIN_EXE_dlock-chaos")).args(arguments).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(complaint), "{arguments:?}: {said}");
    }
    Ok(())
}
