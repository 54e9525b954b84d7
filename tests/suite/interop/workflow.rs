//! The sample workflow for pull requests: actionlint's verdict, and its last step.

use serde_json::Value;

use crate::process::{CLUSTER, Site};
use crate::support::programs::{Run, program};
use kedge_base::yaml;

const WORKFLOW: &str = include_str!("../../../deploy/pull-request.yaml");

#[test]
#[ignore = "interop"]
fn the_workflow_is_valid_serves_forks_and_fails_on_a_refused_change() {
    let site = Site::of(4);
    site.write(".github/workflows/kedge.yaml", WORKFLOW);
    program("actionlint", &site.path("")).succeed();
    let document = yaml::single_document(yaml::documents(WORKFLOW).unwrap()).unwrap();
    let workflow: Value = yaml::typed(&document).unwrap();
    // A fork's pull request gets neither, and only a push fills a cache that all of them can use.
    assert!(!WORKFLOW.contains("vars.") && !WORKFLOW.contains("secrets."));
    assert_eq!(workflow["on"]["push"]["branches"][0], "main");
    assert_eq!(
        workflow["env"]["RUSTUP_TOOLCHAIN"],
        env!("CARGO_PKG_RUST_VERSION")
    );

    site.real("git clone site checkout").succeed();
    site.real("mkdir -p .kedge/bin").succeed();
    let link = site.home().join(".kedge/bin/kedge");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_kedge"), link).unwrap();
    let steps = workflow["jobs"]["validate"]["steps"].as_array().unwrap();
    let run = |base| {
        program("bash", site.home())
            .current_dir(site.home().join("checkout"))
            .args(["-eo", "pipefail", "-c"])
            .arg(steps.last().unwrap()["run"].as_str().unwrap())
            .env("GITHUB_BASE_REF", base)
            .env("GITHUB_STEP_SUMMARY", "../summary")
            .run()
            .code
    };
    assert_eq!((run(""), run("main")), (Some(0), Some(0)));
    let file = format!("../checkout/{CLUSTER}");
    site.change(&file, "vmid: 5001021", "vmid: 5001099");
    assert_eq!(run("main"), Some(1));
    assert!(site.read("../summary").contains("**Refused:**"));
}
