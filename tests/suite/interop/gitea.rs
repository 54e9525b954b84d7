//! A real Gitea, served under a folder: fetching from it, its webhook, and commit statuses.

use std::process::Command;

use serde_json::{Value, json};

use super::server::{Server, free_address};
use crate::process::{CLUSTER, Site, eventually};
use crate::support::programs::{Run, program};

struct Gitea<'a> {
    site: &'a Site,
    url: String,
    admin_token: String,
    _server: Server,
}

fn gitea(site: &Site, line: &str) -> Command {
    let mut command = program("gitea", site.home());
    command
        .arg("--config")
        .arg(site.home().join("app.ini"))
        .args(line.split(' '));
    command
}

fn token(site: &Site, scope: &str) -> String {
    let line = format!(
        "admin user generate-access-token --username ops --token-name {scope} --scopes {scope} --raw"
    );
    let output = gitea(site, &line).succeed();
    // Its log lines may come before or after it.
    let is_token = |line: &&str| line.len() == 40 && hex::decode(line).is_ok();
    output.lines().find(is_token).expect(&output).to_owned()
}

impl<'a> Gitea<'a> {
    fn start(site: &'a Site) -> Self {
        let address = free_address();
        let url = format!("http://{address}/git");
        let config = format!(
            "WORK_PATH = {home}/gitea
            RUN_USER = {user}
            I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
            [server]
            HTTP_ADDR = 127.0.0.1
            HTTP_PORT = {port}
            ROOT_URL = {url}/
            LOCAL_ROOT_URL = {url}/
            USE_SUB_URL_PATH = true
            DISABLE_SSH = true
            OFFLINE_MODE = true
            [database]
            DB_TYPE = sqlite3
            SQLITE_JOURNAL_MODE = WAL
            SQLITE_TIMEOUT = 30000
            [security]
            INSTALL_LOCK = true
            [cron.update_checker]
            ENABLED = false
            [webhook]
            ALLOWED_HOST_LIST = loopback
            ",
            home = site.home().display(),
            user = site.real("id -un").succeed().trim(),
            port = address.port(),
        );
        site.write("../app.ini", &config);
        gitea(site, "migrate").succeed();
        let user = "admin user create --username ops --email ops@example.org --random-password \
            --must-change-password=false";
        gitea(site, user).succeed();
        let log = site.home().join("gitea.log");
        Self {
            admin_token: token(site, "all"),
            _server: Server::start(&mut gitea(site, "web"), address, &log),
            site,
            url,
        }
    }

    fn api(&self, path: &str, body: Option<Value>) -> Value {
        let mut curl = self.site.real("curl --silent --fail-with-body");
        curl.args(["--oauth2-bearer", &self.admin_token])
            .arg(format!("{}/api/v1/{path}", self.url));
        if let Some(body) = body {
            curl.args(["--json", &body.to_string()]);
        }
        serde_json::from_str(&curl.succeed()).unwrap()
    }

    fn push(&self) -> String {
        let commit = self.site.commit();
        let login = format!("//ops:{}@", self.admin_token);
        let remote = self.url.replace("//", &login);
        self.site
            .real(&format!("git -C site push {remote}/ops/site.git main"))
            .succeed();
        commit
    }

    /// kedge's own, the oldest first, as `state: description`.
    fn statuses(&self, commit: &str) -> Vec<String> {
        let path = format!("repos/ops/site/statuses/{commit}?sort=highestindex");
        let mut statuses = self.api(&path, None).as_array().unwrap().clone();
        statuses.retain(|status| status["context"] == "kedge");
        statuses.sort_by_key(|status| status["id"].as_u64());
        let line = |status: &Value| {
            let words = [&status["status"], &status["description"]];
            words.map(|word| word.as_str().unwrap()).join(": ")
        };
        statuses.iter().map(line).collect()
    }

    #[track_caller]
    fn await_status(&self, commit: &str, start: &str) {
        eventually(start, || {
            let last = self.statuses(commit).pop();
            last.is_some_and(|status| status.starts_with(start))
        });
    }
}

#[test]
#[ignore = "interop"]
fn a_push_wakes_the_daemon_and_gets_its_result_as_a_status() {
    let site = Site::of(2);
    let gitea = Gitea::start(&site);
    gitea.api("user/repos", Some(json!({"name": "site", "private": true})));
    site.write(
        ".github/workflows/kedge.yaml",
        include_str!("../../../deploy/pull-request.yaml"),
    );
    let first = gitea.push();
    let reader = token(&site, "read:repository");
    site.write("../git-token", &reader);
    site.write("../status-token", &reader);
    site.write("../webhook-secret", "s3cret\n");
    // It never polls, so only the webhook can announce a push.
    let config = format!(
        "source: {{url: '{}/ops/site.git', tokenFile: git-token, poll: 365d}}
stateDir: state
interval: 500ms
listen: 127.0.0.1:0
webhook: {{secretFile: webhook-secret}}
commitStatus: {{forge: gitea, tokenFile: status-token}}
",
        gitea.url
    );
    site.write("../config.yaml", &config);
    let daemon = site.daemon_in_sync();

    eventually("the refusal", || {
        daemon
            .log()
            .contains("403 Forbidden; check that `tokenFile`")
    });
    site.write("../status-token", &token(&site, "write:repository"));
    site.control("reload").succeed();
    gitea.await_status(&first, "success: in sync");

    let url = format!("{}/webhook", daemon.url());
    let hook = json!({
        "type": "gitea",
        "active": true,
        "events": ["push"],
        "config": {"url": url, "content_type": "json", "secret": "s3cret"},
    });
    gitea.api("repos/ops/site/hooks", Some(hook));
    site.control("pause").succeed();
    site.change(CLUSTER, "  disk: 20\n", "  disk: 20\n  tags: [blue]\n");
    let second = gitea.push();
    gitea.await_status(&second, "pending: demo");
    site.control("resume").succeed();
    gitea.await_status(&second, "success: in sync");

    site.change(CLUSTER, "cores:", "croes:");
    let third = gitea.push();
    gitea.await_status(&third, "failure: rejected: clusters/demo.yaml");
    assert!(!daemon.log().contains(&reader));

    // It has no runner, but it has understood the sample workflow.
    let runs = gitea.api("repos/ops/site/actions/runs", None);
    assert!(runs["total_count"].as_u64() > Some(0), "{runs}");
}
