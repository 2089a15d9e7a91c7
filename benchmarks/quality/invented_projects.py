"""The files of two invented projects, for `working_files`. Tables and logs are seeded, around a few fixed records."""

import json
import random

NAMES = "Abara Bellamy Castillo Dunmore Eriksen Fontaine Galloway Haddad Ibarra Jansen".split()  # noqa: SIM905


def among(rng: random.Random, usual: list[str], fixed: list[str]) -> list[str]:
    for line in fixed:
        usual.insert(rng.randrange(len(usual)), line)
    return usual


def log(rng: random.Random, stamp: str, usual: list[str], fixed: list[str]) -> str:
    lines = among(rng, [rng.choice(usual).format(n=rng.randint(10, 999)) for _ in range(150)], fixed)
    return "".join(f"{stamp.format(h=8 + n // 20, m=n * 3 % 60)} {line}\n" for n, line in enumerate(lines))


def notebook(*cells: str | tuple[str, str]) -> str:
    def cell(given: str | tuple[str, str]) -> dict:
        if isinstance(given, str):
            return {"cell_type": "markdown", "metadata": {}, "source": given}
        printed = [{"output_type": "stream", "name": "stdout", "text": given[1]}]
        return {"cell_type": "code", "metadata": {}, "source": given[0], "outputs": printed}

    return json.dumps({"cells": list(map(cell, cells)), "metadata": {}, "nbformat": 4, "nbformat_minor": 4}, indent=1)


def shop() -> dict[str, str]:
    rng = random.Random(0)
    orders = [
        f"{5000 + n},{rng.choice(NAMES)},{rng.choice(['kettle', 'lamp', 'toaster', 'rug'])},{rng.randint(1, 9)},"
        f"{rng.randint(10, 400)}.50,{rng.choice(['shipped', 'pending'])},"
        f"2024-0{rng.randint(1, 8)}-{rng.randint(10, 28)}"
        for n in range(120)
    ]
    special = [
        "7311,Okafor,hammock,2,189.90,returned,2024-09-03",
        "7420,Lindqvist,telescope,1,742.00,cancelled,2024-10-17",
        "7555,Moreau,bookshelf,14,96.25,shipped,2024-11-21",
    ]
    staff = [{"name": name, "role": "packer", "extension": 200 + n, "city": "Leeds"} for n, name in enumerate(NAMES)]
    staff.insert(4, {"name": "Zoë Varga", "role": "accountant", "extension": 731, "city": "Malmö"})
    staff.insert(8, {"name": "Idris Mbeki", "role": "buyer", "extension": 655, "city": "Durban"})
    package = {
        "name": "shopfront", "version": "3.8.1", "license": "MPL-2.0", "engines": {"node": ">=20.11"},
        "scripts": {"build": "vite build", "test": "vitest run --coverage", "lint": "eslint src"},
        "dependencies": {"react": "18.3.1", "axios": "1.7.4", "dayjs": "1.11.13", "zustand": "4.5.5"},
    }  # fmt: skip
    return {
        "orders.csv": "\n".join(["id,customer,product,quantity,price,status,date", *among(rng, orders, special)]),
        "staff.json": json.dumps({"staff": staff}),
        "package.json": json.dumps(package, indent=2),
        "app.log": log(
            rng,
            "2024-09-12 {h:02}:{m:02}:07",
            ["INFO GET /cart 200 {n}ms", "INFO user {n} logged in", "DEBUG cache hit for item {n}"],
            [
                "ERROR payment gateway timed out after 45s for order 6604",
                "WARN disk usage at 91% on /var/data",
                "INFO backup finished, 3127 files written to /mnt/vault",
                "ERROR smtp connection refused by mail.internal:2525",
            ],
        ),
        "compose.yaml": "services:\n  web:\n    image: shopfront:3.8\n    ports:\n      - 8443:443\n"
        "    restart: always\n"
        "  db:\n    image: postgres:15.4\n    mem_limit: 768m\n    environment:\n      POSTGRES_USER: till\n"
        "      POSTGRES_DB: ledger\n  cache:\n    image: redis:7.2\n    command: redis-server --maxmemory 96mb\n"
        "  worker:\n    image: shopjobs:1.2\n    deploy:\n      replicas: 6\n",
        "settings.ini": "[server]\nhost = 0.0.0.0\nport = 9310\ntimeout = 75\n\n[mail]\nsender = noreply@shop.example\n"
        "port = 2525\ntimeout = 12\n\n[uploads]\n; in megabytes\nmax_size = 48\nfolder = /srv/incoming\n\n"
        "[logging]\nlevel = WARNING\nkeep_days = 21\n",
        "Dockerfile": "FROM python:3.12-slim\nWORKDIR /opt/shop\nCOPY . .\nRUN pip install -r requirements.txt\n"
        'USER grocer\nEXPOSE 9310\nCMD ["gunicorn", "shop:app"]\n',
        "pricing.py": "VAT_RATE = 0.19\nFREE_SHIPPING_FROM = 65\n\n\ndef discount(customer):\n"
        '    """Loyal customers get a share off."""\n    if customer.orders > 25:\n'
        "        return 0.12\n    return 0\n\n\n"
        "def shipping(weight):\n    if weight > 30:\n        raise TooHeavyError(weight)\n"
        "    return 4.9 + 0.3 * weight\n\n\n"
        "def refund(order, grace_days=28):\n    return order.total if order.age <= grace_days else 0\n\n\n"
        "def convert(amount, currency='NOK'):\n    return round(amount * RATES[currency], 2)\n",
        "churn.ipynb": notebook(
            "# Churn study\n\nThe data were exported from the CRM by Priya in March.",
            ("df = pd.read_parquet('customers_q1.parquet')\nprint(len(df))", "18422\n"),
            "## Model",
            ("model = RandomForestClassifier(n_estimators=350, max_depth=9)\nmodel.fit(X, y)", ""),
            ("print('accuracy', model.score(X_test, y_test))", "accuracy 0.873\n"),
            "## Conclusion\n\nLate deliveries are the strongest sign that a customer will leave.",
        ),
    }


def clinic() -> dict[str, str]:
    rng = random.Random(1)
    stock = [
        f"M{100 + n};{rng.choice(['gauze', 'gloves', 'syringe', 'mask'])};{rng.choice(NAMES)};{rng.randint(5, 900)};"
        f"{rng.choice('ABC')}{rng.randint(1, 9)};{rng.randint(1, 28)}-{rng.choice(['Jan', 'Mar', 'May'])}-25"
        for n in range(120)
    ]
    special = [
        "M771;stethoscope;Rasmussen;37;F4;8-Aug-25",
        "M802;crutches;Tanaka;58;G7;22-Oct-25",
        "M913;thermometer;Winslow;264;H2;5-Dec-25",
    ]
    events = [json.dumps({"event": "check_in", "room": n, "by": rng.choice(NAMES)}) for n in range(40)]
    rare = [
        json.dumps({"event": "fire_drill", "minutes": 17, "by": "René Szabo"}),
        json.dumps({"event": "power_cut", "minutes": 43, "floor": "basement"}),
    ]
    flags = {
        "booking": {"slotMinutes": 25, "maxDaysAhead": 84, "allowWalkIns": False},
        "reminders": {"channel": "sms", "hoursBefore": 36, "senderName": "Elmfield"},
        "billing": {"currency": "CHF", "lateFee": 18.5, "provider": "Payrexx"},
    }
    return {
        "stock.csv": "\n".join(["code;item;supplier;units;shelf;delivered", *among(rng, stock, special)]),
        "events.jsonl": "\n".join(among(rng, events, rare)),
        "features.json": json.dumps(flags, indent=2),
        "system.log.1": log(
            rng,
            "Nov  4 {h:02}:{m:02}:31 reception",
            ["cron[{n}]: session opened", "dhclient[{n}]: lease renewed", "cupsd[{n}]: job completed"],
            [
                "kernel: Out of memory: killed process 4471 (imaging)",
                "sshd[88]: Failed password for admin from 10.4.7.19",
                "certbot[31]: certificate for portal.example expires in 13 days",
                "smartd[12]: device /dev/sdc has 56 bad sectors",
            ],
        ),
        "deploy.yml": "api:\n  replicas: 7\n  image: elmfield/api:5.2.0\n  resources:\n    cpu: 750m\n    memory: 3Gi\n"
        "  healthcheck:\n    path: /alive\n    interval: 40s\nscheduler:\n  replicas: 2\n  timezone: Europe/Zurich\n"
        "backup:\n  bucket: elm-archive-02\n  retention_days: 180\n",
        "project.toml": '[project]\nname = "elmfield"\nversion = "0.14.2"\nrequires-python = ">=3.11"\n\n[database]\n'
        'host = "pg.elm.internal"\nport = 6432\npool_size = 35\n\n[queue]\nhost = "mq.elm.internal"\nport = 5673\n\n'
        "[tool.ruff]\nline-length = 104\n",
        "nginx.conf": "server {\n    listen 8088;\n    server_name portal.example;\n    client_max_body_size 64m;\n"
        "    location /static {\n        root /var/www/elm;\n        expires 9d;\n    }\n}\n",
        "appointments.js": "const MAX_RETRIES = 8;\nconst LUNCH_BREAK = '12:45';\n\n"
        "function cancel(visit) {\n  if (hoursUntil(visit) < 6) {\n"
        "    throw new LateCancellationError(visit.id);\n  }\n"
        "  visit.state = 'cancelled';\n}\n\n// Children pay a reduced fee.\nfunction fee(patient) {\n"
        "  return patient.age < 16 ? 22 : 70;\n}\n\nfunction exportCalendar(doctor, format = 'ical') {\n"
        "  return render(doctor.visits, format);\n}\n",
        "waiting.ipynb": notebook(
            "# Waiting times\n\nVisits on public holidays were excluded.",
            (
                "visits = pd.read_csv('visits_2024.csv')\nmedian_wait = visits.wait.median()\nprint(median_wait)",
                "19.5\n",
            ),
            "## Forecast",
            ("fit = Ridge(alpha=0.35).fit(X, y)\nprint('rmse', rmse(fit))", "rmse 6.42\n"),
            "## Advice\n\nAdding a second nurse on Mondays would shorten the queue the most.",
        ),
    }


PROJECTS = {"tune": shop, "test": clinic}
