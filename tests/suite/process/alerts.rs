//! What the daemon tells chats, webhooks and the forge.

use std::net::TcpListener;

use kedge::source::{SourceConfig, commit_all};
use serde_json::json;

use super::site::{CLUSTER, Site, eventually};
use crate::support::programs::Run;
use crate::support::web::Receiver;

const MARKUP: &str = "<!channel> <b>&```\nERROR forged";

#[test]
fn each_receiver_hears_of_the_start_and_the_end_of_drift_even_if_it_was_down() {
    let (site, receiver, silent) = (
        Site::of(2).built(),
        Receiver::start(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let (url, silent_url) = (&receiver.url, silent.local_addr().unwrap());
    site.write(
        "../slack-url",
        &format!("\u{feff}{url}/slack/T0P-SECRET\r\n"),
    );
    site.write("../ntfy-token", "tk_1\n");
    site.configure(&format!(
        "alerts:
  - {{type: webhook, url: 'http://{silent_url}'}}
  - {{type: webhook, url: '{url}/hook'}}
  - {{type: Slack, urlFile: slack-url}}
  - {{type: ntfy, url: '{url}/ntfy', tokenFile: ntfy-token}}
  - {{type: ntfy, url: '{url}/errors', level: error}}"
    ));
    let daemon = site.daemon_in_sync();
    receiver.answer(503);
    site.rename_worker("scratch");
    eventually("a second try", || {
        receiver.posts("/hook", 503).len() > 1 && site.worker_name() == "demo-w1"
    });
    receiver.answer(200);
    let all = |path| {
        receiver
            .posts(path, 200)
            .iter()
            .map(|post| post.body.clone())
            .collect::<String>()
    };
    eventually("the end", || {
        ["/hook", "/slack", "/ntfy"]
            .iter()
            .all(|path| all(path).contains("drift corrected"))
    });

    let fields = |post: &crate::support::web::Post| {
        ["site", "event", "level", "by"].map(|key| post.json()[key].clone())
    };
    let heard: Vec<_> = receiver.posts("/hook", 200).iter().map(fields).collect();
    assert_eq!(
        json!(heard),
        json!([
            ["home", "drift", "WARN", "root@pam"],
            ["home", "corrected", "INFO", null]
        ])
    );
    assert_eq!(
        all("/slack")
            .matches("found scratch (changed by root@pam)")
            .count(),
        1
    );
    let headers = &receiver.posts("/ntfy", 200)[0].headers;
    assert_eq!(
        [&headers["authorization"], &headers["title"]],
        ["Bearer tk_1", "kedge at home"]
    );
    assert_eq!(all("/errors"), "");
    let complaints = daemon.lines("event", "undelivered");
    assert_eq!(
        complaints
            .iter()
            .filter(|line| line["message"].as_str().unwrap().contains("webhook-2"))
            .count(),
        1
    );
    assert!(!daemon.log().contains("T0P-SECRET"));

    receiver.answer(404);
    site.rename_worker("again");
    eventually("a loss", || {
        daemon
            .get("/metrics")
            .1
            .contains("kedge_undelivered_total{target=\"webhook-2\"} 2")
    });
}

#[test]
fn markup_stays_text_in_a_chat_and_a_newline_forges_no_log_line() {
    let (site, receiver) = (Site::of(2).built(), Receiver::start());
    site.configure(&format!(
        "alerts: [{{type: slack, url: '{}', level: info}}]",
        receiver.url
    ));
    site.write("README.md", "The lab\n");
    let commit = commit_all(&site.path(""), &MARKUP.replace('\n', "\r")).unwrap();
    let daemon = site.start(&mut site.control("run"));
    site.await_sync(&commit);
    site.sim().edit_config_file(5_001_021, "name", MARKUP);
    let texts = || {
        Vec::from_iter(
            receiver
                .posts("/", 200)
                .iter()
                .map(|post| post.json()["text"].as_str().unwrap().to_owned()),
        )
    };
    eventually("the correction", || {
        texts().concat().contains("drift corrected")
    });

    assert_eq!(
        texts()
            .concat()
            .matches("&lt;!channel&gt; &lt;b&gt;&amp;'''")
            .count(),
        2,
        "{:?}",
        texts()
    );
    assert!(texts().iter().all(|text| text.matches('`').count() == 6
        && text.ends_with("```")
        && !text.contains('<')));
    for text in [
        daemon.log(),
        texts().concat(),
        site.control("history").succeed(),
    ] {
        assert!(
            text.contains("forged")
                && !text
                    .split(['\r', '\n'])
                    .any(|line| line.starts_with("ERROR forged")),
            "{text}"
        );
    }
}

#[test]
fn the_forge_hears_how_each_commit_fares() {
    for (forge, project, failed) in [
        ("gitlab", "projects/ops%2Fsite", "failed"),
        ("GitHub", "repos/ops/site", "failure"),
    ] {
        let (site, receiver) = (Site::of(1), Receiver::start());
        site.write("../token", "t0ken");
        let api = &receiver.url;
        site.configure(&format!(
            "commitStatus: {{forge: {forge}, tokenFile: token, api: '{api}/v/', repository: ops/site}}"
        ));
        site.write("README.md", "The lab\n");
        let (good, _daemon) = (site.commit(), site.daemon_in_sync());
        site.change(CLUSTER, "cores:", "croes:");
        let bad = site.commit();
        let posts = |commit: &str| receiver.posts(&format!("/v/{project}/statuses/{commit}"), 200);
        eventually("the failure", || !posts(&bad).is_empty());

        assert_eq!(
            Vec::from_iter(posts(&good).iter().map(|post| post.json()["state"].clone())),
            ["pending", "success"]
        );
        let [failure] = &posts(&bad)[..] else {
            panic!("not one status")
        };
        assert_eq!(
            (&failure.json()["state"], &*failure.headers["authorization"]),
            (&json!(failed), "Bearer t0ken")
        );
        assert!(
            failure.json()["description"]
                .as_str()
                .unwrap()
                .contains("croes")
        );
    }
}

#[test]
fn a_commit_that_a_newer_one_overtakes_does_not_stay_pending() {
    let (site, receiver) = (Site::of(1), Receiver::start());
    site.write("../token", "t0ken");
    site.configure(&format!(
        "mode: observe\ncommitStatus: {{forge: github, tokenFile: token, api: '{}', repository: ops/site}}",
        receiver.url
    ));
    site.write("README.md", "First\n");
    let (older, _daemon) = (site.commit(), site.daemon());
    let posts = || receiver.posts(&format!("/repos/ops/site/statuses/{older}"), 200);
    eventually("pending", || posts().len() == 1);
    site.write("README.md", "Second\n");
    let newer = site.commit();
    eventually("a final status", || posts().len() == 2);
    let last = posts()[1].json();
    assert!(
        last["state"] == "error" && last["description"].as_str().unwrap().contains(&newer[..7]),
        "{last}"
    );
}

/// As `Ci::CreateCommitStatusService` does. It is also busy at first.
fn gitlab() -> Receiver {
    let mut state = None;
    Receiver::replying(move |post| {
        let new = post.json()["state"].as_str().unwrap().to_owned();
        let Some(state) = &mut state else {
            state = Some(String::new());
            return Some((409, json!({})));
        };
        if std::mem::replace(state, new) == "pending" && state == "pending" {
            let message = "Cannot transition status via :enqueue from :pending (Reason(s): Status \
                cannot transition via \"enqueue\")";
            return Some((400, json!({"message": message})));
        }
        None
    })
}

#[test]
fn gitlab_refusing_a_second_pending_is_no_loss() {
    let (site, gitlab) = (Site::of(1), gitlab());
    site.write("../token", "t0ken");
    site.configure(&format!(
        "mode: observe\ncommitStatus: {{forge: gitlab, tokenFile: token, api: '{}', repository: ops/site}}",
        gitlab.url
    ));
    let daemon = site.daemon();
    eventually("pending", || gitlab.posts("/", 200).len() == 1);
    assert_eq!(daemon.stop(), Some(0));

    let daemon = site.daemon();
    let complaints = daemon.lines("event", "undelivered").len();
    eventually("a second pending", || gitlab.posts("/", 400).len() == 1);
    site.reconfigure("mode: observe\n", "");
    site.control("reload").succeed();
    eventually("the success", || gitlab.posts("/", 200).len() == 2);
    assert_eq!(daemon.lines("event", "undelivered").len(), complaints);
}

#[test]
fn the_forge_is_found_from_each_form_of_url() {
    let found = |url| {
        SourceConfig::for_url(url)
            .on_forge()
            .map(|(origin, path)| format!("{origin} {path}"))
    };
    for url in [
        "git@git.example:ops/site.git",
        "git.example:ops/site",
        "ssh://git@git.example:2222/ops/site.git",
    ] {
        assert_eq!(found(url).unwrap(), "https://git.example ops/site");
    }
    assert_eq!(
        found("https://git.example:3000/a/b/site.git/").unwrap(),
        "https://git.example:3000 a/b/site"
    );
    assert_eq!(found("/srv/site"), None);
}

#[test]
fn a_receiver_that_cannot_be_used_stops_the_start_and_is_named() {
    let site = Site::of(1);
    site.write("../empty", "\n");
    let config = site.read("../config.yaml");
    let cases = [
        (
            "alerts: [{type: slack}]",
            "entry 1: give either `url` or `urlFile`",
        ),
        (
            "alerts: [{type: slack, urlFile: absent}]",
            "absent: cannot be read",
        ),
        (
            "alerts: [{type: ntfy, url: ntfy.example/topic}]",
            "starts with https://",
        ),
        (
            "alerts: [{type: ntfy, url: 'http://me:hunter2@127.0.0.1:1'}]",
            "use `tokenFile`",
        ),
        (
            "alerts: [{type: slak, url: 'http://127.0.0.1:1'}]",
            "did you mean `slack`",
        ),
        (
            "commitStatus: {forge: gitea, tokenFile: empty}",
            "`api` and `repository` are needed",
        ),
        ("webhook: {secretFile: empty}", "must hold the secret alone"),
    ];
    for (setting, words) in cases {
        site.write("../config.yaml", &format!("{config}{setting}\n"));
        let ran = site.control("run").run();
        assert!(
            ran.code == Some(1) && ran.stderr.contains(words) && !ran.stderr.contains("hunter2"),
            "{ran:?}"
        );
    }
}
