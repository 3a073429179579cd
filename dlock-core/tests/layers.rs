//! Inside the core, imports run one way, and what decides does no I/O.

use std::fs;
use std::path::{Path, PathBuf};

/// What every layer may use.
const SHARED: &str = "backend clock error limits protocol settings target telemetry \
                      Error Kind PauseCause Result Settings";
const LOCK_TYPES: &str = "client driver inspect locks recipes runtime Acquire Client ForceUnlock Guard Held RwLock \
                          Mutex Participant Status TryAcquire";
const IMPURE: [&str; 8] =
    ["async ", ".await", "Mutex<", "RwLock<", "::now(", "Runtime", "Lanes", "tracing::"];

fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.to_string_lossy().rsplit('/').next().unwrap().contains("test") {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|it| it == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code: Vec<_> =
                text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            found.push((path, code.join("\n")));
        }
    }
    found
}

fn layer(name: &str) -> Vec<(PathBuf, String)> {
    let found = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name));
    assert!(!found.is_empty(), "there is no layer {name}");
    found
}

/// The modules and items of the crate's root that `code` names.
fn imports(code: &str) -> Vec<&str> {
    let is_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(str::trim).collect(),
        None => vec![rest],
    });
    paths
        .filter_map(|path| path.split(|it| !is_name(it)).next())
        .filter(|it| !it.is_empty())
        .collect()
}

#[test]
fn no_import_runs_upward_or_through_a_layer() {
    // The lock types give the machine its inputs, under the driver's mutex.
    let above = format!("{LOCK_TYPES} machine");
    for (name, below) in [
        ("protocol", ""),
        ("machine", "runtime"),
        ("topology", "topology"),
        ("transport", "runtime Runtime"),
        ("driver", "machine runtime topology transport Runtime"),
        ("locks", &above),
        ("recipes", LOCK_TYPES),
        ("inspect", LOCK_TYPES),
    ] {
        for (path, code) in layer(name) {
            let is_allowed = |it: &&str| {
                SHARED.split_whitespace().chain(below.split_whitespace()).any(|ok| ok == *it)
            };
            assert_eq!(imports(&code).into_iter().find(|it| !is_allowed(it)), None, "in {path:?}");
            assert!(!code.contains("Weak<Driver>"), "in {path:?}");
        }
    }
}

#[test]
fn what_decides_has_no_io_clock_or_mutex() {
    for (path, code) in [layer("topology"), layer("machine")].concat() {
        // A claim is what the machine shares with a caller's task.
        let impurity =
            IMPURE.into_iter().find(|word| code.contains(word) && !path.ends_with("claim.rs"));
        assert_eq!(impurity, None, "in {path:?}");
    }
}
