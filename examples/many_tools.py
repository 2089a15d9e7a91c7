"""Two hundred invented tools for the examples. Four of them work."""

RECORDS = """invoice ticket supplier warehouse product employee contract meeting vehicle campaign coupon subscription
timesheet expense lead project task document device licence review survey booking refund""".split()  # noqa: SIM905
ACTIONS = {
    "archive": "Archives the {} with this id.",
    "approve": "Approves the {} with this id.",
    "delete": "Deletes the {} with this id.",
    "duplicate": "Makes a copy of the {} with this id.",
    "export": "Exports the {} with this id as a PDF.",
    "history": "Lists the changes to the {} with this id.",
    "lock": "Locks the {} with this id against edits.",
    "restore": "Restores the deleted {} with this id.",
}
MORE = {
    "send_postcard": "Sends a postcard.",
    "roll_dice": "Rolls dice.",
    "play_radio": "Plays the radio.",
    "ring_bell": "Rings the doorbell.",
}


def tool(name, description, /, **parameters):
    properties = {key: {"type": kind, "description": about} for key, (kind, about) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


WORKING = {
    "find_customer": lambda name: {"customer_id": 4821 if name == "Maria Lopez" else None},
    "get_balance": lambda customer_id: {"balance": "312.50 euros" if customer_id == 4821 else None},
    "get_weather": lambda city: {"city": city, "sky": "rain"},
    "set_timer": lambda minutes: {"rings_in_minutes": minutes},
}
TOOLS = [
    *(
        tool(f"{action}_{record}", about.format(record), id=("integer", f"The {record}'s id."))
        for record in RECORDS
        for action, about in ACTIONS.items()
    ),
    *(tool(name, about) for name, about in MORE.items()),
    tool("find_customer", "Finds a customer by name.", name=("string", "The full name.")),
    tool("get_balance", "Gets the account balance of a customer.", customer_id=("integer", "The customer's id.")),
    tool("get_weather", "Gets the weather forecast for a city.", city=("string", "The city.")),
    tool("set_timer", "Sets a timer.", minutes=("integer", "The minutes until it rings.")),
]
