//! Commits signed by real git, with ssh-keygen and gpg.

use serde_json::{Value, json};

use super::git_site::GitSite;
use crate::support::programs::Run;

/// Keeps the head's signature, and changes what it signs.
async fn assert_an_altered_head_is_refused(site: &GitSite, settings: &Value) {
    site.write(
        "altered",
        site.git(&["cat-file", "commit", "HEAD"]) + " and more\n",
    );
    let altered = site.git(&["hash-object", "-w", "-t", "commit", "../altered"]);
    site.git(&["update-ref", "HEAD", &altered]);
    site.assert_refused(settings, "no good signature").await;
}

#[tokio::test]
#[ignore = "interop"]
async fn only_a_head_signed_by_a_listed_ssh_key_is_taken() {
    let site = GitSite::new();
    let (listed, _) = (
        site.ssh_key("listed", "ed25519"),
        site.ssh_key("unlisted", "ed25519"),
    );
    let signed = |message, key: &str| {
        let key = format!("user.signingKey={}", site.path(key).display());
        site.commit(message, &["commit.gpgSign=true", "gpg.format=ssh", &key])
    };
    site.write(
        "signers",
        format!("\u{feff}# operators\r\nops@localhost namespaces=\"git\" {listed}\r\n"),
    );
    let settings = json!({"url": "site", "allowedSigners": {"ssh": "signers"}});

    let unsigned = site.commit("unsigned", &[]);
    site.assert_refused(&settings, "is not signed").await;
    signed("by a stranger", "unlisted");
    site.assert_refused(&settings, "no good signature").await;
    let good = signed("good", "listed");
    assert_eq!(site.head(&settings).await, Ok(good.clone()));
    site.source(&settings).at(&good).await.unwrap();
    site.source(&settings).at(&unsigned).await.unwrap_err();
    site.assert_refused(
        &json!({"url": "site", "allowedSigners": {"openpgp": "signers"}}),
        "its kind of signature",
    )
    .await;
    site.assert_refused(
        &json!({"url": "site", "allowedSigners": {"ssh": "absent"}}),
        "cannot be read",
    )
    .await;
    for (options, taken) in [
        ("", true),
        ("valid-before=\"20200101\"", false),
        ("namespaces=\"file\"", false),
    ] {
        site.write("other", format!("*@localhost {options} {listed}"));
        let outcome = site
            .head(&json!({"url": "site", "allowedSigners": {"ssh": "other"}}))
            .await;
        assert_eq!(outcome.is_ok(), taken, "{options}: {outcome:?}");
    }
    assert_an_altered_head_is_refused(&site, &settings).await;
}

/// Stops the agent that gpg starts for this home.
struct Agent<'a>(&'a GitSite);

impl Drop for Agent<'_> {
    fn drop(&mut self) {
        self.0
            .program("gpgconf")
            .args(["--kill", "gpg-agent"])
            .run();
    }
}

#[tokio::test]
#[ignore = "interop"]
async fn only_a_head_signed_by_a_current_openpgp_key_is_taken() {
    let site = GitSite::new();
    let _agent = Agent(&site);
    let gpg = |arguments: &[&str]| {
        site.program("gpg")
            .args(["--batch", "--passphrase", ""])
            .args(arguments)
            .succeed()
    };
    for name in ["operator", "forge", "stranger"] {
        gpg(&["--quick-generate-key", name, "ed25519", "sign", "never"]);
    }
    let signed = |key| {
        site.commit(
            key,
            &["commit.gpgSign=true", &format!("user.signingKey={key}")],
        )
    };
    let export = |names: &[&str]| {
        names
            .iter()
            .map(|name| gpg(&["--armor", "--export", name]))
            .collect::<String>()
    };
    site.write(
        "keys.asc",
        export(&["operator", "forge"]).replace('\n', "\r\n"),
    );
    gpg(&["--output", "keys.gpg", "--export", "forge"]);
    let with = |file| json!({"url": "site", "allowedSigners": {"openpgp": file}});

    signed("stranger");
    site.assert_refused(&with("keys.asc"), "no good signature")
        .await;
    let good = signed("forge");
    assert_eq!(site.head(&with("keys.asc")).await, Ok(good.clone()));
    assert_eq!(site.head(&with("keys.gpg")).await, Ok(good));
    assert_an_altered_head_is_refused(&site, &with("keys.asc")).await;

    let good = signed("operator");
    assert_eq!(site.head(&with("keys.asc")).await, Ok(good));
    let fingerprint = site.git(&["log", "-1", "--format=%GF"]);
    site.write(
        "revocation",
        site.read(&format!(".gnupg/openpgp-revocs.d/{fingerprint}.rev"))
            .replace(":-----", "-----"),
    );
    gpg(&["--import", "revocation"]);
    site.write("keys.asc", export(&["operator"]));
    site.assert_refused(&with("keys.asc"), "no good signature")
        .await;

    gpg(&[
        "--faked-system-time",
        "20200101T000000",
        "--quick-generate-key",
        "expired",
        "ed25519",
        "sign",
        "1y",
    ]);
    site.write(".gnupg/gpg.conf", "faked-system-time 20200601T000000\n");
    signed("expired");
    site.write("keys.asc", export(&["expired"]));
    site.assert_refused(&with("keys.asc"), "no good signature")
        .await;
}
