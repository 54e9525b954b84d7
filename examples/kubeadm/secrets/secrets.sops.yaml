proxmox:
    token: ENC[AES256_GCM,data:YyCoD+qiwYxTlS44xBAWDSmoXx4AyWY=,iv:3TfVNt08f4iA8B9o7N5O0i6anRh8BgGGoPPGuUc0IXA=,tag:CnlPrOP8s4S5sgUxvAa19A==,type:str]
kubeadm:
    token: ENC[AES256_GCM,data:1Dwyn/Gu5g==,iv:Pjau/8TRuZ3izxWhgGXOCNZQlO4Qt1mETU9VML5xeRY=,tag:e868dW+SeecaPLSNdpTU5w==,type:str]
    caCertificate: ENC[AES256_GCM,data:Wb8w9O0Y2Q==,iv:ekLXyDvrhUSWciEA0HU38Mk7gBdnMsUM/NkHZRXXjCg=,tag:rt/8Q0rzH8LjQuN6z906Yw==,type:str]
    caKey: ENC[AES256_GCM,data:wr8xbUtStw==,iv:eTcwy9sfkmrtu5YevFnbooD9dtZ/hYkykMIX43ABtE8=,tag:tMg6Rd9o9mTe2c7ZbLZ0YQ==,type:str]
sops:
    age:
        - enc: |
            -----BEGIN AGE ENCRYPTED FILE-----
            YWdlLWVuY3J5cHRpb24ub3JnL3YxCi0+IFgyNTUxOSB4aVBuanNzUUdMRm9BMkdm
            aERjVDBMVDhZUTl1ZEJiS2l1d3BKNFdyYWdvCmxva1ZPU0JQZVQvK0JxZWZxanBT
            ZFNLM0NNMTAvSFY5eG5qMW5YYUhMYncKLS0tIDd2a0U2dlpFVmQyOENlQTM1Q2RW
            QTM3QXo4Q2grK0d5MXF0b2tyR09HR3MKKjh83WQc3653o2Crl0dJYQI1IZDRH62q
            ZdMOPQoEzUIFwmJRdYaUEJtzWHZNnMiqRVC/NOzU4Pq2fENdLMTRFA==
            -----END AGE ENCRYPTED FILE-----
          recipient: age1num48swewgrlhzvn4mwe0plrd5gv6n9ks6nu2lhkmr5gtplucvhq2lk5xt
    lastmodified: "2026-12-31T03:47:05Z"
    mac: ENC[AES256_GCM,data:RbVKvGSMgbJPLmE5+NuM/xNHVmv8w4cemXbMiPI9ZFERA83CiVlSlYvcwx2kWWU6Tcbj73Ss10TUj0aXKP2/ZbXeoWUJXD6XpQJCZrH9fGZx3AkER9BP+xJpBEwvXEHMf2m2vQqLI2wL2kTtnF8+SgEhKQLyUmUrlYeeYu3MT5w=,iv:CieEO4QRVuYznoQ+tOU61B2VsLy+/T5MIYRmCLcXRa4=,tag:Tt2DSyVih2FchCxo/BGfyA==,type:str]
    unencrypted_suffix: _unencrypted
    version: 3.13.1
