"""A scripted expert for LIBERO-10, which reads the simulator's state to demonstrate to `mini`."""

from math import pi

from unpatch.policies.mini.expert.skills import (
    MICROWAVE_TILT,
    Carry,
    CloseDrawer,
    CloseMicrowave,
    Skill,
    TurnOnStove,
    Vector,
)
from unpatch.sim.scene import World

CAN, BOX, KNOB = (0, -0.003, 0.018), (0, 0, 0.001), (0, 0.001, 0.079)
WHITE_RIM, YELLOW_RIM = (0, -0.052, 0.085), (0, 0.062, 0.080)


def _to_basket(item: str, grasp: Vector, x: float) -> Carry:
    return Carry(item, grasp, "basket_1", (x, 0, 0.155), travel=0.67, tolerance=0.1)


def _to_plate(mug: str, rim: Vector, plate: str) -> Carry:
    return Carry(mug, rim, plate, (0, rim[1], 0.098), travel=0.65, tolerance=0.03)


def _to_stove(pot: str, x: float) -> Carry:
    return Carry(pot, KNOB, "flat_stove_1_cook_region", (x, 0, 0.173), travel=1.15)


PLANS: dict[int, tuple[Skill, ...]] = {
    0: (_to_basket("alphabet_soup_1", CAN, -0.03), _to_basket("tomato_sauce_1", CAN, 0.03)),
    1: (_to_basket("cream_cheese_1", BOX, -0.015), _to_basket("butter_1", BOX, 0.015)),
    2: (TurnOnStove(), _to_stove("moka_pot_1", 0.0)),
    3: (
        Carry(
            "akita_black_bowl_1", (0.047, 0, 0.035), "white_cabinet_1_bottom_region",
            (0.04, -0.012, 0.02), travel=1.06, yaw=pi / 2, tolerance=0.06,
        ),
        CloseDrawer(),
    ),
    4: (
        _to_plate("porcelain_mug_1", WHITE_RIM, "plate_1"),
        _to_plate("white_yellow_mug_1", YELLOW_RIM, "plate_2"),
    ),
    5: (
        Carry(
            "black_book_1", (0, -0.012, 0.115), "desk_caddy_1_back_contain_region",
            (0, 0, 0.075), travel=1.21, yaw=pi / 2, release_yaw=-pi / 2,
        ),
    ),
    6: (
        _to_plate("porcelain_mug_1", WHITE_RIM, "plate_1"),
        Carry(
            "chocolate_pudding_1", BOX, "living_room_table_plate_right_region",
            (0, 0.025, 0.045), travel=0.6,
        ),
    ),
    7: (_to_basket("alphabet_soup_1", CAN, -0.025), _to_basket("cream_cheese_1", BOX, 0.025)),
    8: (_to_stove("moka_pot_2", -0.048), _to_stove("moka_pot_1", 0.048)),
    9: (
        Carry(
            "white_yellow_mug_1", (0, -0.056, 0.068), "microwave_1",
            (-0.035, -0.073, 0.11), travel=1.06, yaw=pi / 2, tilt=MICROWAVE_TILT, entry=0.16,
            tolerance=0.07,
        ),
        CloseMicrowave(),
    ),
}  # fmt: skip


def current_skill(world: World) -> Skill:
    """Returns the first unfinished skill in the task's plan, or the last if all are done."""
    plan = PLANS[world.scene.task.index]
    return next((skill for skill in plan if not skill.done(world)), plan[-1])
