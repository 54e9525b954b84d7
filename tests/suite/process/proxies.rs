//! What goes through the proxy that the environment names.

use super::site::{Site, eventually};
use crate::support::web::Receiver;

#[test]
fn a_proxy_carries_alerts_but_neither_proxmox_nor_loopback() {
    let (site, proxy, receiver) = (Site::of(2), Receiver::start(), Receiver::start());
    // Its certificate counts as public.
    site.change("kedge.yaml", "    ca: proxmox-ca.pem\n", "");
    let commit = site.commit();
    let elsewhere = receiver.url.replace("127.0.0.1", "alerts.localhost");
    site.configure(&format!(
        "alerts: [{{type: webhook, url: '{elsewhere}'}}, {{type: webhook, url: '{}'}}]",
        receiver.url
    ));
    let mut run = site.control("run --json");
    run.env("SSL_CERT_FILE", site.path("proxmox-ca.pem"))
        .env("HTTPS_PROXY", &proxy.url)
        .env("HTTP_PROXY", &proxy.url);
    let _daemon = site.start(&mut run);
    site.await_sync(&commit);
    site.rename_worker("scratch");
    eventually("the alerts", || {
        !proxy.posts("", 200).is_empty() && !receiver.posts("", 200).is_empty()
    });
    for request in proxy.posts("", 200) {
        assert!(request.path.starts_with(&elsewhere), "{request:?}");
    }
}
