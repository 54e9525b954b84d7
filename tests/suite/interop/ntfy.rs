//! Alerts as a subscriber of a real ntfy gets them.

use serde_json::{Value, json};

use super::server::{Server, free_address};
use crate::process::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

const TOKEN: &str = "tk_0123456789abcdefghijklmnopqrs";
const ANY_BCRYPT_HASH: &str = "$2b$10$fl6kVV2tNdgRuSBRHgT9RubdA7CHltKouVkaan.Bp3Kz55ZWcjxUm";

#[test]
#[ignore = "interop"]
fn an_alert_and_its_end_arrive_on_a_private_topic() {
    let (site, address) = (Site::of(2).built(), free_address());
    let config = json!({
        "listen-http": address,
        "auth-file": "ntfy-users.db",
        "auth-default-access": "deny-all",
        "auth-users": [format!("kedge:{ANY_BCRYPT_HASH}:user")],
        "auth-access": ["kedge:alerts:rw"],
        "auth-tokens": [format!("kedge:{TOKEN}")],
        "visitor-request-limit-exempt-hosts": "127.0.0.1",
    });
    site.write("../ntfy.yaml", &config.to_string());
    let mut serve = site.real("ntfy serve --config ntfy.yaml");
    let _ntfy = Server::start(&mut serve, address, &site.home().join("ntfy.log"));
    site.write("../ntfy-token", TOKEN);
    site.configure(&format!(
        "alerts:
  - {{type: ntfy, url: 'http://{address}/alerts', tokenFile: ntfy-token}}
  - {{type: ntfy, url: 'http://{address}/alerts'}}"
    ));
    // Each line of each message, after its title and its priority.
    let received = || {
        let poll = format!("curl -sf --oauth2-bearer {TOKEN} http://{address}/alerts/json?poll=1");
        let mut lines = Vec::new();
        for message in site.real(&poll).succeed().lines() {
            let message: Value = serde_json::from_str(message).unwrap();
            let (title, priority) = (&message["title"], &message["priority"]);
            let text = message["message"].as_str().unwrap();
            lines.extend(
                text.lines()
                    .map(|line| format!("{title} {priority} {line}")),
            );
        }
        lines.join("\n")
    };

    let daemon = site.daemon_in_sync();
    site.rename_worker("scratch");
    eventually("the end", || received().contains("drift corrected"));
    site.change(CLUSTER, "cores:", "córes:");
    site.commit();
    eventually("the error", || received().contains("córes"));
    insta::assert_snapshot!(received(), @r#"
    "kedge at home" 3 WARN demo: vm demo-w1 (5001021): drift: name should be demo-w1, found scratch (changed by root@pam)
    "kedge at home" 3 INFO demo: vm demo-w1 (5001021): drift corrected (update)
    "kedge at home" 4 ERROR commit rejected: clusters/demo.yaml:16: vm: unknown key `córes` (hint: did you mean `cores`?)
    "#);
    eventually("the refusal", || {
        let refusal = "cannot deliver to ntfy-2: HTTP 403 Forbidden; check that `tokenFile`";
        daemon.log().contains(refusal)
    });
}
