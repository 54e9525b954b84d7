proxmox:
    token: ENC[AES256_GCM,data:ihgY1xMk4xM1Tu+U4EV3YrbJ+8Z4P76umK+sUCMaDPDvMsqXVSuLJQxRPuSJ2yM9Dncw1uI=,iv:6PLkupYs6IHqB0WbnbxV12G+ZlGcgDcgNmfrfhHfKOs=,tag:h0YkkLo9Ln2w05eRWWd3eg==,type:str]
sops:
    age:
        - enc: |
            -----BEGIN AGE ENCRYPTED FILE-----
            YWdlLWVuY3J5cHRpb24ub3JnL3YxCi0+IFgyNTUxOSBWakdvLytRdzE1aDhrUmc0
            K2JYVDhUYVVaTXlybGdreXZjNE9IUHFDYVFZCmpyZWFJdm1NOXR6eUovNVVhNDd4
            Z2lWODBQR1NpNStDWnhxY0F4aVBFRWcKLT4gfDojZmEseC1ncmVhc2Ugb341ViBF
            eE9bXnc3IDVlQmxkCngxL3hoYWN2VVF6dzJvb1JsVjhuRHhFRG1LU29ndm1BTG1j
            dU9qeEMramo2TGJqTmMrdUlHZVlOZXdtU2VibDYKeVhLditYR09TU3hxZG9ESVV5
            UmpCaTBWU2lIYzZ4VHZ3eHpvNDRwT055TDZ0WFFtR1hYeWh5Tk8xL1l5Ci0tLSBz
            bm5kdXlnUmdSMTVmbnJucS9tMGNGbnhMQ0ZiUGg5bG1PZUh2NjhyMHMwCtPn7L7M
            tCuog/C6iU7uiACJ0qN3og/siXnRk0Cncg14KqpLd5l3qoWzyJ+e5IJaMRGAv4RT
            V+vmQrP3gaNU8Jo=
            -----END AGE ENCRYPTED FILE-----
          recipient: age1num48swewgrlhzvn4mwe0plrd5gv6n9ks6nu2lhkmr5gtplucvhq2lk5xt
    lastmodified: "2026-12-26T11:20:16Z"
    mac: ENC[AES256_GCM,data:nUh0f5N6pOLDnpQg+30rVr//Pwu1SenBNdbJ3kp9dOxII+hBrswtPOtjK84/U3VV3G2eX3ok0Np+K1AA60SJqaziaTd5YybghAZ5IpSjsOOQdVFMUP9svWWkZqCZEf6i5XQOwFafsKM8Ls2GuNw0tOn2sLsqmIPOWaXG9WO+YR4=,iv:4c92TAWQ4S6bW0ryEeTnDyUaXRYTE0N4yCFH9n1wwZg=,tag:dcLyVIR5A6Jc7WMmgHeHzA==,type:str]
    unencrypted_suffix: _unencrypted
    version: 3.13.1
