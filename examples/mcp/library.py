"""An MCP server for a small lending library. Its records are made up, and are kept in memory."""

import random
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

Record = dict[str, Any]

READS = ToolAnnotations(read_only_hint=True)
FIRST_NAMES = ("Ana", "Ben", "Carla", "Dev", "Elif", "Farid", "Greta", "Hugo")
LAST_NAMES = ("Moss", "Okafor", "Lind")
BRANCHES = ("Harbour", "Hillside", "Market", "Parkway", "Riverside", "Station")
ADJECTIVES = ("Silent", "Glass", "Winter", "Hidden", "Copper", "Last")
NOUNS = ("Garden", "Bridge", "Letter", "Island", "Mirror")

rng = random.Random(0)
names = [f"{first} {last}" for last in LAST_NAMES for first in FIRST_NAMES]
titles = [f"{adjective} {noun}" for noun in NOUNS for adjective in ADJECTIVES]
members = [
    {"member_id": f"M{number}", "name": name, "branch": rng.choice(BRANCHES), "phone": f"555-01{rng.randrange(100):02}"}
    for number, name in zip(rng.sample(range(100, 1000), len(names)), names, strict=True)
]
books = [
    {"book_id": f"B{number}", "title": title, "year": rng.randrange(1950, 2025), "pages": rng.randrange(90, 700)}
    for number, title in zip(rng.sample(range(100, 1000), len(titles)), titles, strict=True)
]
loans = [
    {
        "loan_id": f"L{number}",
        "member_id": members[index % len(members)]["member_id"],
        "book_id": book["book_id"],
        "title": book["title"],
        "days_left": rng.randrange(3, 29),
    }
    for index, (number, book) in enumerate(zip(rng.sample(range(100, 1000), len(books)), books, strict=True))
]

server = MCPServer("library", instructions="You work at a library's desk. Look ids up, and never guess them.")


def _find(records: list[Record], key: str, value: str) -> Record:
    for record in records:
        if record[key].casefold() == value.casefold():
            return record
    raise ToolError(f"there is no such {key}: {value}")


@server.tool(annotations=READS)
def list_members() -> list[str]:
    """The names of all members."""
    return names


@server.tool(annotations=READS)
def find_member(name: str) -> Record:
    """A member's id, branch and phone, by their full name."""
    return _find(members, "name", name)


@server.tool(annotations=READS)
def list_loans(member_id: str) -> list[Record]:
    """The books that a member has borrowed."""
    member = _find(members, "member_id", member_id)
    return [loan for loan in loans if loan["member_id"] == member["member_id"]]


@server.tool(annotations=READS)
def get_book(book_id: str) -> Record:
    """A book's title, year and pages."""
    return _find(books, "book_id", book_id)


@server.tool()
def renew_loan(loan_id: str) -> Record:
    """Extend a loan by 14 days."""
    loan = _find(loans, "loan_id", loan_id)
    loan["days_left"] += 14
    return loan


@server.tool()
def move_member(member_id: str, branch: str) -> Record:
    """Move a member to another branch."""
    if branch not in BRANCHES:
        raise ToolError(f"the branches are {', '.join(BRANCHES)}")
    member = _find(members, "member_id", member_id)
    member["branch"] = branch
    return member


if __name__ == "__main__":
    server.run()
