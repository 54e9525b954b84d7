//! The daemon's HTTP routes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use kedge::daemon::config::Listen;

use super::site::{Site, eventually};
use crate::support::programs::Run;
use crate::support::web::request;

/// The example in GitHub's documentation on validating deliveries.
const SECRET: &str = "It's a Secret to Everybody";
const PAYLOAD: &str = "Hello, World!";
const SIGNATURE: &str = "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";

#[test]
fn only_a_genuine_webhook_makes_the_daemon_fetch() {
    let site = Site::of(1);
    let (origin, second) = (
        site.home().join("origin"),
        format!("127.{}.0.250:9753", site.sim().settings().network),
    );
    site.write("../secret", &format!("{SECRET}\r\n"));
    site.configure(&format!(
        "mode: observe\nwebhook: {{secretFile: secret, listen: '{second}'}}"
    ));
    // Turning a link is a push that the daemon's watch cannot see.
    site.reconfigure("/site\"", "/origin\"\n  poll: 1h");
    let push = |number: usize| {
        site.write("README.md", &number.to_string());
        let (commit, copy) = (site.commit(), site.home().join(format!("copy-{number}")));
        site.real("cp -r site").arg(&copy).succeed();
        let _ = std::fs::remove_file(&origin);
        std::os::unix::fs::symlink(copy, &origin).unwrap();
        commit
    };
    let (first, daemon) = (push(0), site.daemon());
    eventually("the first commit", || site.status()["commit"] == first);
    let post =
        |headers: &[(&str, &str)], body| request(&daemon.url(), "POST /webhook", headers, body).0;
    let github = format!("sha256={SIGNATURE}");

    push(1);
    assert_eq!(post(&[], PAYLOAD), 401);
    assert_eq!(
        post(&[("X-Hub-Signature-256", &github)], "Hello, World?"),
        401
    );
    assert_eq!(
        post(
            &[
                ("X-Hub-Signature-256", &github[..20]),
                ("X-Gitea-Signature", "")
            ],
            PAYLOAD
        ),
        401
    );
    assert_eq!(
        post(&[("X-Hub-Signature-256", &github[..21])], PAYLOAD),
        401
    );
    assert_eq!(post(&[("X-Gitlab-Token", &SECRET[1..])], PAYLOAD), 401);
    assert_eq!(
        post(
            &[("X-Gitlab-Token", SECRET), ("Content-Length", "5242881")],
            ""
        ),
        413
    );
    assert_eq!(daemon.get("/webhook").0, 405);
    assert_eq!(site.status()["commit"], first);

    let genuine = [
        ("X-Hub-Signature-256", &*github),
        ("X-Gitea-Signature", SIGNATURE),
        ("X-Forgejo-Signature", SIGNATURE),
        ("X-Gitlab-Token", SECRET),
    ];
    for (number, header) in (2..).zip(genuine) {
        let commit = push(number);
        assert_eq!(request(&second, "POST /webhook", &[header], PAYLOAD).0, 202);
        eventually("the fetch", || site.status()["commit"] == commit);
    }
    assert_eq!(request(&second, "GET /", &[], "").0, 404);
}

#[test]
fn a_burst_of_webhooks_is_merged_while_a_fetch_is_under_way() {
    let (site, remote) = (Site::of(1), TcpListener::bind("127.0.0.1:0").unwrap());
    site.write("../secret", SECRET);
    let source = format!(
        "source: {{url: 'git://{}/site', poll: 1h}}",
        remote.local_addr().unwrap()
    );
    site.write(
        "../config.yaml",
        &format!(
            "{source}\nstateDir: state\ninterval: 1h\nlisten: 0\nwebhook: {{secretFile: secret}}"
        ),
    );
    let (daemon, held) = (site.daemon(), remote.accept().unwrap());
    (0..50).for_each(|_| {
        assert_eq!(
            request(
                &daemon.url(),
                "POST /webhook",
                &[("X-Gitlab-Token", SECRET)],
                ""
            )
            .0,
            202
        )
    });
    drop(held);
    drop(remote.accept().unwrap());
    std::thread::sleep(std::time::Duration::from_secs(1));
    remote.set_nonblocking(true).unwrap();
    assert!(remote.accept().is_err(), "a third fetch");
}

#[test]
fn readiness_takes_a_commit_and_nothing_is_controlled_over_http() {
    let site = Site::of(1);
    site.change("kedge.yaml", "site:", "sight:");
    site.commit();
    let daemon = site.daemon();
    assert_eq!(
        [daemon.get("/healthz"), daemon.get("/readyz")],
        [(200, "ok\n".into()), (503, "no commit is applied\n".into())]
    );
    eventually("the rejection on the page", || {
        daemon.get("/").1.contains("unknown key `sight`")
    });
    site.change("kedge.yaml", "sight:", "site:");
    site.commit();
    eventually("readiness", || daemon.get("/readyz").0 == 200);
    for (line, status) in [
        ("POST /pause", 404),
        ("POST /", 405),
        ("POST /webhook", 404),
        ("HEAD /metrics", 200),
    ] {
        assert_eq!(request(&daemon.url(), line, &[], "").0, status, "{line}");
    }
    let socket = std::fs::metadata(site.home().join("state/control.sock")).unwrap();
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&socket) & 0o777, 0o600);
}

#[test]
fn the_page_and_the_metrics_refuse_a_foreign_host_name() {
    let site = Site::of(1);
    site.write("../secret", SECRET);
    site.configure(
        "mode: observe\nallowedHosts: [Kedge.example.org]\nwebhook: {secretFile: secret}",
    );
    let daemon = site.daemon();
    let status = |line: &str, host: &str| {
        let (mut stream, mut reply) = (
            TcpStream::connect(&daemon.url()["http://".len()..]).unwrap(),
            String::new(),
        );
        let head = format!(
            "{line} HTTP/1.1\r\nHost: {host}\r\nX-Gitlab-Token: {SECRET}\r\nContent-Length: 0\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply[9..12].to_owned()
    };
    for host in [
        "localhost",
        "LOCALHOST.:8080",
        "127.0.0.1:9753",
        "[::1]:9753",
        "kedge.example.org:443",
    ] {
        assert_eq!(
            [status("GET /", host), status("GET /metrics", host)],
            ["200", "200"],
            "{host}"
        );
    }
    for host in [
        "other.example",
        "localhost.other.example",
        "127.0.0.1.other.example",
        "a.kedge.example.org",
        "",
    ] {
        assert_eq!(
            [status("GET /", host), status("HEAD /metrics", host)],
            ["403", "403"],
            "{host}"
        );
        assert_eq!(
            [status("GET /healthz", host), status("POST /webhook", host)],
            ["200", "202"],
            "{host}"
        );
    }
}

#[test]
fn listen_is_read_as_people_type_it() {
    let read = |text: &str| {
        Listen::try_from(text.to_owned()).map(|listen| listen.0.map(|address| address.to_string()))
    };
    for text in [
        "9753",
        "localhost:9753",
        "127.0.0.1:9753",
        "http://127.0.0.1:9753/",
    ] {
        assert_eq!(read(text), Ok(Some("127.0.0.1:9753".into())));
    }
    assert_eq!(
        [read("Off"), read("false"), read("[::]:80")],
        [Ok(None), Ok(None), Ok(Some("[::]:80".into()))]
    );
    assert!(
        [":9753", "0.0.0.0", "bastion:9753", "70000"]
            .into_iter()
            .all(|text| read(text).is_err())
    );
}

#[test]
fn a_taken_port_stops_the_daemon_only_if_its_config_names_it() {
    let (site, taken) = (Site::of(1), TcpListener::bind("127.0.0.1:0").unwrap());
    let named = format!("listen: {}", taken.local_addr().unwrap());
    site.reconfigure("listen: 127.0.0.1:0", &named);
    assert!(
        site.control("run")
            .run()
            .stderr
            .contains("cannot listen on")
    );
    // If this fails, something else has the port, which does as well.
    let _default = TcpListener::bind(kedge::daemon::config::DEFAULT_ADDRESS);
    site.reconfigure(&named, "");
    assert_eq!(site.daemon_in_sync().lines("object", "listen").len(), 1);
}
