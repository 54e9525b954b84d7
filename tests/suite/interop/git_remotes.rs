//! Fetching from real `git http-backend` and a real sshd, on loopback.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use serde_json::json;
use tokio::net::TcpListener;

use super::git_site::GitSite;
use super::private_tls::{PrivateTls, authority};
use super::sshd::Sshd;
use crate::support::programs::Run;
use crate::support::secrets::input;

/// Runs `git http-backend` as a CGI program, for the user `deploy` with the token `hunter2`.
async fn answer(
    site: Arc<GitSite>,
    request: Request<Incoming>,
) -> http::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let header = |name: &str| {
        head.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    };
    let body = body.collect().await.unwrap().to_bytes();
    if let Some(port) = head
        .uri
        .path()
        .strip_prefix("/moved/")
        .and_then(|rest| rest.split('/').next())
    {
        let elsewhere = format!("https://localhost:{port}/site/info/refs?service=git-upload-pack");
        return Response::builder()
            .status(301)
            .header("location", elsewhere)
            .body(Full::default());
    }
    if header("authorization") != format!("Basic {}", BASE64_STANDARD.encode("deploy:hunter2")) {
        return Response::builder()
            .status(401)
            .header("www-authenticate", "Basic realm=\"git\"")
            .body(Full::default());
    }
    let mut backend = site.program("git");
    backend
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", site.root())
        .stdin(input(body))
        .envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REQUEST_METHOD", head.method.as_str()),
            ("PATH_INFO", head.uri.path()),
            ("QUERY_STRING", head.uri.query().unwrap_or_default()),
            ("CONTENT_TYPE", header("content-type")),
        ]);
    let output = backend.output().unwrap().stdout;
    let end = output
        .windows(4)
        .position(|bytes| bytes == b"\r\n\r\n")
        .unwrap();
    let mut response = Response::builder();
    for (name, value) in str::from_utf8(&output[..end])
        .unwrap()
        .lines()
        .filter_map(|line| line.split_once(": "))
    {
        response = if name == "Status" {
            response.status(&value[..3])
        } else {
            response.header(name, value)
        };
    }
    response.body(Full::from(output[end + 4..].to_vec()))
}

/// Serves with a certificate for `names`, whose CA goes to `ca.pem`. Gives the port.
async fn serve_https(site: &Arc<GitSite>, names: &[&str]) -> u16 {
    let PrivateTls { acceptor, ca, leaf } = PrivateTls::new(names);
    site.write("ca.pem", ca);
    site.write("leaf.pem", leaf);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (site, port) = (site.clone(), listener.local_addr().unwrap().port());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (site, Ok(stream)) = (site.clone(), acceptor.accept(socket).await) else {
                continue;
            };
            let service = hyper::service::service_fn(move |request| answer(site.clone(), request));
            let stream = hyper_util::rt::TokioIo::new(stream);
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(stream, service),
            );
        }
    });
    port
}

#[tokio::test]
#[ignore = "interop"]
async fn https_needs_a_trusted_server_and_the_right_token() {
    let site = Arc::new(GitSite::new());
    let port = serve_https(&site, &["127.0.0.1", "localhost"]).await;
    let url = format!("https://127.0.0.1:{port}/site");
    let good = json!({"url": url, "caFile": "ca.pem", "username": "deploy", "tokenFile": "token"});
    let with = |key: &str, value: Option<&str>| {
        let mut settings = good.clone();
        settings[key] = json!(value);
        settings
    };
    site.write("token", "\u{feff}hunter2\r\n");
    site.assert_refused(&good, "has no branch `main`").await;
    let first = site.commit("first", &[]);
    assert_eq!(site.head(&good).await, Ok(first.clone()));
    assert_eq!(
        site.head(&with("caFile", Some("leaf.pem"))).await,
        Ok(first.clone())
    );
    let second = site.commit("second", &[]);
    assert_eq!(site.head(&good).await, Ok(second));
    site.git(&["reset", "-q", "--hard", &first]);
    assert_eq!(site.head(&good).await, Ok(first));

    site.write("other-ca.pem", authority("another CA").pem());
    site.write("stale", "hunter2-expired");
    site.assert_refused(&with("caFile", None), "source.caFile")
        .await;
    site.assert_refused(&with("caFile", Some("other-ca.pem")), "not trusted")
        .await;
    site.assert_refused(&with("caFile", Some("token")), "holds no PEM certificate")
        .await;
    site.assert_refused(&with("tokenFile", None), "source.tokenFile")
        .await;
    site.assert_refused(&with("tokenFile", Some("stale")), "refused the token")
        .await;
    site.assert_refused(&with("tokenFile", Some("absent")), "absent: cannot be read")
        .await;
    site.assert_refused(&with("url", Some(&format!("{url}-typo"))), "404")
        .await;
    site.assert_refused(
        &with(
            "url",
            Some(&format!("https://127.0.0.1:{port}/moved/{port}")),
        ),
        "redirect",
    )
    .await;
    let misnamed = serve_https(&site, &["git.invalid"]).await;
    site.assert_refused(
        &with("url", Some(&format!("https://127.0.0.1:{misnamed}/site"))),
        "not valid for name",
    )
    .await;
}

#[tokio::test]
#[ignore = "interop"]
async fn ssh_needs_a_known_host_and_the_right_key() {
    let site = Arc::new(GitSite::new());
    let [host, stranger] = ["host", "stranger"].map(|name| site.ssh_key(name, "ed25519"));
    site.write(
        "authorized",
        [
            site.ssh_key("deploy", "ed25519"),
            site.ssh_key("deploy-rsa", "rsa"),
        ]
        .join("\n"),
    );
    let sshd = Sshd::start(site.root(), "");
    let port = sshd.port;
    let user = site.program("id").arg("-un").succeed();
    let url = format!(
        "ssh://{}@127.0.0.1:{port}{}",
        user.trim(),
        site.path("site").display()
    );
    let with_key =
        |key: Option<&str>| json!({"url": url, "sshKeyFile": key, "knownHostsFile": "known"});
    let (good, name) = (with_key(Some("deploy")), format!("[127.0.0.1]:{port}"));

    site.write("known", format!("# a comment\r\nother,{name} {host}"));
    let first = site.commit("first", &[]);
    assert_eq!(site.head(&good).await, Ok(first));
    site.write("known", format!("{name} {host}\n"));
    site.program("ssh-keygen")
        .args(["-H", "-f", "known"])
        .succeed();
    assert!(site.read("known").starts_with("|1|"));
    site.write(
        "deploy-rsa",
        site.read("deploy-rsa").replace('\n', "\r\n").trim_end(),
    );
    let second = site.commit("second", &[]);
    assert_eq!(site.head(&with_key(Some("deploy-rsa"))).await, Ok(second));

    site.assert_refused(&with_key(Some("stranger")), "refused the SSH key")
        .await;
    site.assert_refused(
        &with_key(Some("deploy.pub")),
        "deploy.pub: holds no SSH private key",
    )
    .await;
    site.assert_refused(&with_key(None), "source.sshKeyFile")
        .await;
    site.assert_refused(
        &json!({"url": url, "sshKeyFile": "deploy"}),
        "source.knownHostsFile",
    )
    .await;
    for (known, cause) in [
        (format!("{name} {stranger}"), "lists another host key"),
        (format!("127.0.0.1 {host}"), "lists no ssh-ed25519 host key"),
        (format!("*,!{name} {host}"), "lists no ssh-ed25519 host key"),
        (
            format!("{name} {host}\n@revoked * {host}"),
            "revokes the host key",
        ),
    ] {
        site.write("known", known);
        site.assert_refused(&good, cause).await;
    }
}

#[tokio::test]
#[ignore = "interop"]
async fn a_push_to_a_local_bare_repository_is_noticed() {
    let site = GitSite::new();
    site.commit("first", &[]);
    site.git(&["clone", "-q", "--bare", ".", "../bare.git"]);
    let source = site.source(
        &json!({"url": format!("file://{}", site.path("bare.git").display()), "poll": "1d"}),
    );
    source.fetch().await.unwrap();
    let second = site.commit("second", &[]);
    site.git(&["push", "-q", "../bare.git", "main"]);
    tokio::time::timeout(std::time::Duration::from_secs(60), source.changed())
        .await
        .unwrap();
    assert_eq!(source.fetch().await.unwrap().commit, second);
}
