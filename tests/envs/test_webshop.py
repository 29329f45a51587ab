"""WebShop's files, pages and reward."""

import json

import pytest

import etude
from etude.envs.products import Goal
from etude.envs.webshop.env import WebShop
from etude.envs.webshop.site import Site
from tests.envs.grading import graded

HATS = "Clothing \u203a Men \u203a Hats"


def item(asin, name, query="hats", category=HATS, pricing="$12.50", **options):
    offered = {key: [{"value": value} for value in values] for key, values in options.items()}
    return {
        "asin": asin,
        "name": name,
        "query": query,
        "category": "fashion",
        "product_category": category,
        "pricing": pricing,
        "images": [""],
        "full_description": "Knitted by hand.",
        "small_description": ["Warm. ", "Machine wash."],
        "customization_options": offered or "",
    }


ITEMS = [
    item("A1", "Wool Hat", Color=["Navy Blue", "Red/White"], Size=["Large"]),
    item("A2", "Straw Hat", pricing="$1,200.00 - $1,300.00"),
    item("A3", "Wool Rug", "rugs", "Home \u203a Rugs", ""),
    item("A4", "Steel Kettle", "kettles", "Home \u203a Kitchen"),
    item("nan", "Wool Hat"),
    item("A1", "Wool Hat Again"),
]
ATTRIBUTES = {
    "A1": {
        "attributes": ["pure wool"],
        "instruction": "Find me hats",
        "instruction_attributes": ["pure wool", "machine wash"],
    },
    "A2": {"attributes": []},
}
WISHES = ["wool pure", "machine wash"]
WRITTEN = {"instruction": "a blue wool hat.", "instruction_options": ["light blue"]}
INSTRUCTIONS = {"A1": [WRITTEN | {"instruction_attributes": wishes} for wishes in (WISHES, [])]}


@pytest.fixture
def files(tmp_path):
    contents = {"products": ITEMS, "attributes": ATTRIBUTES, "instructions": INSTRUCTIONS}
    for name, content in contents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    return {name: tmp_path / f"{name}.json" for name in contents}


def test_goals_are_made_from_the_published_files(files):
    (written,) = WebShop(**files, eval_tasks=0, unused_tasks=0).tasks("train")
    limit = written["price_upper"]
    assert limit in (30, 40, 50) and written["goal_options"] == ["light blue"]
    assert written["instruction"] == f"a blue wool hat, and price lower than {limit}.00 dollars"
    shop = WebShop(files["products"], files["attributes"], eval_tasks=1, unused_tasks=0)
    generated = [*shop.tasks("eval"), *shop.tasks("train")]
    assert sorted(row["instruction"].partition(", and price")[0] for row in generated) == [
        "Find me hats with color: navy blue, and size: large",
        "Find me hats with color: red | white, and size: large",
    ]


def test_what_is_not_on_sale_takes_no_place_among_the_results(files):
    files["products"].write_text(json.dumps([item("nan", "Hat"), item("A1", "Hat")] * 60 + ITEMS))
    site = Site(WebShop(**files).catalogue, "Go")
    assert site.act("search", "hat") and [p.asin for p in site.found] == ["A1", "A2"]


def test_the_options_that_a_table_pads_a_goal_with_are_no_wishes():
    row = {"asin": "A1", "goal_options": {"color": "red", "size": None}, "price_upper": "$20"}
    assert Goal.of(row) == Goal("A1", [], {"color": "red"}, 20)


def test_pages_and_what_they_offer(files):
    site = Site(WebShop(**files).catalogue, "Go")
    top = "Instruction: [SEP] Go [SEP] Back to Search [SEP] "
    assert site.text == "WebShop [SEP] Instruction: [SEP] Go [SEP] Search"
    assert not site.act("click", "search") and site.act("search", "straw")
    results = "Page 1 (Total results: 1) [SEP] Next > [SEP] A2 [SEP] Straw Hat [SEP] "
    assert site.text == f"{top}{results}$1200.0 to $1300.0"
    assert site.act("search", "pure") and site.actions == ["click[back to search]", "click[next >]"]
    assert site.act("search", "wool") and {p.name for p in site.found} == {"Wool Hat", "Wool Rug"}
    assert not site.act("click", "buy now") and site.act("click", "a1")
    assert site.text.removeprefix(top).split(" [SEP] ") == [
        *("< Prev", "color", "navy blue", "red | white", "size", "large", "Wool Hat"),
        *("Price: $12.5", "Rating: N.A.", "Description", "Features", "Reviews", "Buy Now"),
    ]
    assert site.act("click", "Large") and site.act("click", "features")
    assert site.text == f"{top}< Prev [SEP] Warm. [SEP] Machine wash."
    assert site.act("click", "< prev") and site.chosen == {"size": "large"}
    assert site.act("click", "< prev") and site.chosen == {} and "Page 1" in site.text


@pytest.mark.parametrize(
    ("clicks", "reward"),
    [
        (["A1", "navy blue"], 1),  # both options hold "blue", and the attribute is a fuzzy match
        (["A1", "red | white"], 3 / 4),
        (["A2"], 1 / 4),  # its features meet one wish
        (["A3"], 1 / 4),  # with no price it costs $100
        (["A4"], 0),  # it meets two wishes, but its title shares no noun
    ],
)
@pytest.mark.webshop
def test_an_agent_buys_and_earns_the_benchmarks_reward(tmp_path, files, clicks, reward):
    replies = ["Hm.", "I might click[x].\n<action>search[hat rug kettle]</action>"]
    replies += [f"So: click[{name}]" for name in (*clicks, "Buy Now")]

    (row,) = WebShop(**files, eval_tasks=0, unused_tasks=0).tasks("train")
    (episode,) = graded(tmp_path, "webshop", [row | {"replies": replies}], **files)
    assert (episode.reward, episode.metrics["success"]) == (pytest.approx(reward), reward == 1)
    assert episode.metrics["valid_actions"] == pytest.approx(1 - 1 / len(replies))


def test_files_that_cannot_work_are_refused(files):
    def refused(said, data=None, **env):
        with pytest.raises(etude.InputError, match=said):
            etude.evaluate("webshop", env=env, data=data)

    refused("the files give 1 goals, and env.eval_tasks", **files)
    refused("not laid out as WebShop's items_ins_v2", **files | {"attributes": files["products"]})
    rows = [{"instruction": "A hat", "asin": "A9", "attributes": ["wool"]}]
    refused("Set env.attributes", rows, products=files["products"])
    refused("asks for A9", rows, **files)
