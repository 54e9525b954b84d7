//! `kedge reload`, and a daemon whose config has been spoilt since it started.

use super::site::{CLUSTER, Site, eventually};
use crate::support::programs::Run;
use crate::support::web::Receiver;

#[test]
fn a_mistake_in_the_config_fails_the_reload_and_keeps_nobody_from_pausing() {
    let site = Site::of(1);
    let daemon = site.daemon();
    site.configure("mdoe: observe");
    let ran = site.control("reload").run();
    assert!(
        ran.code == Some(1) && ran.stderr.contains("`mdoe`; the old config stays applied"),
        "{ran:?}"
    );
    site.control("pause").succeed();
    assert_eq!(site.status()["paused"], true);

    site.reconfigure("mdoe", "mode");
    site.control("reload").succeed();
    assert_eq!(site.status()["mode"], "observe");
    drop(daemon);
    site.reconfigure("mode", "mdoe");
    assert!(site.control("status").run().stderr.contains("`mdoe`"));
}

#[test]
fn a_reload_does_not_let_drift_take_a_commits_success_back() {
    let (site, forge) = (Site::of(2).built(), Receiver::start());
    site.write("../token", "t0ken");
    site.configure(&format!(
        "mode: observe\ncommitStatus: {{forge: gitea, tokenFile: token, api: '{}', repository: ops/site}}",
        forge.url
    ));
    let states = || {
        let posts = forge.posts("/", 200);
        Vec::from_iter(posts.iter().map(|post| post.json()["state"].clone()))
    };
    let _daemon = site.daemon();
    eventually("the success", || states() == ["success"]);
    site.rename_worker("scratch");
    eventually("the drift", || site.status()["inSync"] == false);
    site.control("reload").succeed();
    site.control("sync").succeed();
    site.change(CLUSTER, "cores:", "croes:");
    site.commit();
    eventually("the next status", || states().len() > 1);
    assert_eq!(states(), ["success", "failure"]);
}
