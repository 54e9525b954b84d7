proxmox:
    token: ENC[AES256_GCM,data:xUqm6kZ+oldijXIhlBkgtQvixB2OJk8CZ2XUFe2d5m1okBNbiErx/xC4/GvUEV+iCIbVado=,iv:hHoke/8xym+/s1P8GZ3lKEWRx+RcNZurSKC3zd1ud6I=,tag:WnIbS9OXxox/d0JJosnYCg==,type:str]
sops:
    age:
        - enc: |
            -----BEGIN AGE ENCRYPTED FILE-----
            YWdlLWVuY3J5cHRpb24ub3JnL3YxCi0+IFgyNTUxOSBFdDFJWTI2bGpndXhRVlBR
            SkE1YUlmdkpzajlWTTUzTEJlRWgzQldjckMwCmNxa3kwTUZOQjd4ZHdremNQcVdj
            VDZ3VlVlQmtIdVJwSFo5SUg5QU9NVG8KLT4gMWpPaydQLWdyZWFzZSAjQCVuTTIK
            d0NDK0s3UWMKLS0tIGxtbVNsaHdmeHlEeXZqc09aeGllY3doYnlNZzJwVjNNMzJW
            U2Y3bFIyYk0K9b5oq1yy98iHT8lDOIup3SePFcLz0h3W6PH9W/rUtOgREajmO8r2
            jRzX/8l7rEas4+2azN3EJeMjvyRSNz4wWg==
            -----END AGE ENCRYPTED FILE-----
          recipient: age1num48swewgrlhzvn4mwe0plrd5gv6n9ks6nu2lhkmr5gtplucvhq2lk5xt
    lastmodified: "2026-12-26T11:20:00Z"
    mac: ENC[AES256_GCM,data:Q/9LoCr5W2BNp526txo7Twimku1r9BvgnwOEGpC7AGQX+o9ZJ3pH6pV5YxrMucvopXXI8ajNBo/bUOSmJA81sQbwqAMkFvQYFff6DEuFkuOUhZG3eUJkM7vpRwANERgFdiv3HAxinMx0JiKQ6SEBFauUdDfbb8mGioqsYBs5I7k=,iv:DSJddf6BFRRmL2F4qC3FHPiToFjXqQzuOelbF/GLlg4=,tag:6m0eVA40VMS4PxiDxfXu6Q==,type:str]
    unencrypted_suffix: _unencrypted
    version: 3.13.1
